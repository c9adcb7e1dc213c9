"""One contract, on every family."""

import copy

import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM, TrainerCallback

from hf_latent import LatentForCausalLM

from ..helpers import (
    FAMILIES,
    QUESTIONS,
    assert_close,
    backbone,
    encode,
    generate,
    latent_model,
    logits_of,
    lora,
    scramble,
    tokenizer,
    trainer_for,
    uncached_logits,
    with_random_lora,
)

pytestmark = pytest.mark.parametrize("family", FAMILIES)


def test_plain_logits_equal_the_backbones(family):
    bare = backbone(family)
    model = LatentForCausalLM.from_backbone(copy.deepcopy(bare), tokenizer())
    assert torch.equal(model(**encode(model)).logits, bare(**encode(model)).logits)


def test_cached_latent_decoding_equals_an_uncached_reference(family):
    model = latent_model(family)
    assert_close(logits_of(generate(model, QUESTIONS[1]))[0], uncached_logits(model, QUESTIONS[1]))


def test_a_padded_batch_equals_its_rows_alone(family):
    model = latent_model(family)
    batch = generate(model)
    for row, question in enumerate(QUESTIONS):
        alone = generate(model, question)
        assert_close(logits_of(batch)[row], logits_of(alone)[0])
        assert_close(batch.latent_states[row], alone.latent_states[0])


@pytest.mark.parametrize("use_lora", [True, False])
def test_every_trainable_weight_gets_a_gradient_within_three_updates(family, use_lora):
    model, moved = latent_model(family), set()

    class Watch(TrainerCallback):
        def on_pre_optimizer_step(self, *args, **kwargs):
            moved.update(name for name, w in model.named_parameters() if w.grad is not None and w.grad.any())

    trainer = trainer_for(model, peft_config=lora() if use_lora else None, max_steps=3)
    trainer.add_callback(Watch())
    trainer.train()
    trainable = {name for name, weight in model.named_parameters() if weight.requires_grad}
    assert moved == trainable
    assert {name.split(".")[0] for name in trainable} == {
        "backbone",
        "exit_gates",
        "exit_maps",
        "thinker",
        "halt_head",
        "pmps",
        "extra_losses",
    }
    assert any("step_encoder" in name for name in trainable)
    assert all("lora_" in name for name in trainable if name.startswith("backbone")) == use_lora


@pytest.mark.parametrize("form", ["small", "whole", "merged"])
def test_save_and_load_change_no_output(family, form, tmp_path):
    backbone(family).save_pretrained(tmp_path / "base")
    model = with_random_lora(LatentForCausalLM.from_backbone(tmp_path / "base", tokenizer(), num_latent_steps=3))
    scramble(model.exit_gates, model.exit_maps, model.halt_head, model.pmps)
    options = {"early_exit": "skip", "exit_threshold": 0.5, "halt_threshold": 0.5}
    expected = logits_of(generate(model, **options))
    if form == "merged":
        model.merge_adapters()
    model.save_pretrained(tmp_path / "out", include_backbone=form != "small")
    for auto in (AutoModel, AutoModelForCausalLM):
        loaded = auto.from_pretrained(tmp_path / "out")
        assert_close(logits_of(generate(loaded, **options)), expected, 1e-3 if form == "merged" else 1e-6)
        assert_close(loaded.state_dict(), model.state_dict(), 0)
