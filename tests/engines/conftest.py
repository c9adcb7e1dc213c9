"""The tests of this folder that are marked `engines` need what `make install-engines` installs, and fail without it."""

import pytest

from hf_latent import LatentForCausalLM
from hf_latent.data import mix_examples
from hf_latent.evaluation import predict

from ..data.test_chat_formats import TEMPLATES, chat_model
from ..helpers import tokenizer, trainer_for
from .models import CHATS, ROWS, engine_backbone


def with_fallback_on_one_row(trainer):
    """Under "auto", it answers one of `ROWS` from its latents, and writes the other's chain."""
    model = trainer.model
    trainer.train()
    confidences = [found.confidence for found in predict(model, ROWS, reasoning="auto")]
    model.config.update({"reasoning": "auto", "min_confidence": sum(confidences) / 2})
    trainer.save_model()
    return trainer.args.output_dir


OPTIONS = {"max_steps": 200, "written_chain_interval": 2, "halt_weight": 0, "gate_weight": 0}


@pytest.fixture(scope="session")
def talker(tmp_path_factory):
    """A checkpoint that has learnt `ROWS` and `CHATS` by heart."""
    model = LatentForCausalLM.from_backbone(engine_backbone("llama", initializer_range=0.05), tokenizer())
    return with_fallback_on_one_row(
        trainer_for(model, tmp_path_factory.mktemp("talker"), mix_examples(ROWS, CHATS), **OPTIONS)
    )


@pytest.fixture(scope="session", params=["the model opens", "the template opens"])
def thinker(request, tmp_path_factory):
    """The same for a thinking model, without the chats."""
    words = chat_model(TEMPLATES[request.param])[0].tokenizer
    backbone = engine_backbone("llama", initializer_range=0.05, vocab_size=len(words))
    model = LatentForCausalLM.from_backbone(backbone, words, prompt_format="chat")
    return with_fallback_on_one_row(trainer_for(model, tmp_path_factory.mktemp("thinker"), ROWS, **OPTIONS))
