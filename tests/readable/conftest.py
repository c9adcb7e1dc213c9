import pytest
from transformers import AutoModel

from .models import learnt, new_model


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return learnt(new_model(base={"initializer_range": 0.05}), tmp_path_factory.mktemp("readable"))


@pytest.fixture
def reader(checkpoint):
    """A model that knows `ROWS` by heart."""
    return AutoModel.from_pretrained(checkpoint)
