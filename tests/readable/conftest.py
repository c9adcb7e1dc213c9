import pytest
from transformers import AutoModel

from hf_latent.training.methods.readable import passes

from .models import learnt, new_model


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        # So few updates teach it its unmerged chains only if half of the rows have them.
        patch.setattr(passes, "THRESHOLDS", (0.5, 0.7, 0.7, 0.9, 0.9, 1.0, 1.0, 1.0, 1.0, 1.0))
        model = new_model(base={"initializer_range": 0.05})
        return learnt(model, tmp_path_factory.mktemp("readable"), learning_rate=5e-3, max_steps=200)


@pytest.fixture
def reader(checkpoint):
    """A model that knows `ROWS` by heart."""
    return AutoModel.from_pretrained(checkpoint)
