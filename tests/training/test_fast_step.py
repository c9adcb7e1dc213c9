"""The training step's passes and waits, and its compiled latent step."""

import dataclasses
import runpy
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from hf_latent import LatentForCausalLM
from hf_latent.model.backbone import padding
from hf_latent.training.fast_paths import compiled
from hf_latent.training.fast_paths.options import NO_FAST_PATHS, FastPathOptions

from ..helpers import (
    FAMILIES,
    assert_close,
    latent_model,
    lora,
    loss_and_gradients,
    tokenizer,
    trainer_for,
    uneven_rows,
    with_random_lora,
)

count = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/support/step_counts.py"))["count"]
GRAPHS = []
WIDE_WINDOW = {"mistral": {"sliding_window": 100}, "gemma3_text": {"sliding_window": 100}}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "options", [{}, {"skip_weight": 1, "coconut_weight": 1, "activation_checkpointing": True}], ids=str
)
def test_branches_that_share_a_pass_give_the_loss_and_gradients_of_the_plain_pass(family, options, monkeypatch):
    monkeypatch.setattr(padding, "MIN_PAIRS", 0)
    model = with_random_lora(latent_model(family, base=WIDE_WINDOW.get(family)))
    trainer = trainer_for(model, exit_weight=1, **options)
    model.checkpoints_layers = bool(options)
    assert trainer.objective.fast_paths == FastPathOptions()
    fast = loss_and_gradients(trainer)
    trainer.objective.compiled_step = compiled.recorded_latent_step
    fixed = loss_and_gradients(trainer)
    # Skipping needs a cache.
    trainer.objective.fast_paths = dataclasses.replace(NO_FAST_PATHS, cache=bool(options))
    plain = loss_and_gradients(trainer)
    assert_close([fast, fixed], [plain, plain], 1e-3)


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_an_update_makes_one_pass_more_than_its_latents_and_waits_twice(micro_batches):
    trainer = trainer_for(model := latent_model(num_latent_steps=5), peft_config=lora(), exit_weight=1)
    trainer.objective.fast_paths = dataclasses.replace(trainer.objective.fast_paths, attend_by_row=False)

    collated = [trainer.data_collator(list(trainer.train_dataset)) for _ in range(micro_batches)]

    def update():

        batches, plan = trainer.get_batch_samples(iter(collated), micro_batches, torch.device("cpu"))
        for batch in batches:
            trainer.training_step(model, batch, plan)
        trainer._get_grad_norm(model)

    counts = count(update, model.backbone.model.layers[0].input_layernorm)
    assert (counts["passes"], counts["waits"]) == (6 * micro_batches, 2)


def test_the_counter_sees_each_kind_of_wait():
    x = torch.arange(4.0)
    kinds = [
        x.sum().item,
        lambda: x.tolist(),
        x.nonzero,
        lambda: x[x > 1],
        lambda: bool(x.any()),
        lambda: x[torch.arange(2)],
    ]
    assert [count(kind, torch.nn.Identity())["waits"] for kind in kinds] == [1, 1, 1, 1, 1, 0]


def test_a_model_that_chose_flash_attention_trains_through_sdpa_and_keeps_its_choice():
    runs = []
    for attention in ("sdpa", "flash_attention_2"):
        model = latent_model()
        model.backbone.config._attn_implementation = attention
        trainer_for(model).train()
        runs.append(model.state_dict())
        assert model.backbone.config._attn_implementation == attention
    assert_close(*runs, 0)


@torch._dynamo.register_backend
def counting_aot_eager(graph, inputs):
    GRAPHS.append(graph)
    return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_twenty_compiled_updates_match_eager_ones_with_one_graph_for_each_bucket(family, monkeypatch):
    monkeypatch.setattr(compiled, "SHORTEST_BUCKET", 16)
    torch.compiler.reset()
    GRAPHS.clear()
    rows, runs, widths = uneven_rows(40), [], set()
    for row in rows[::10]:
        row["prompt"] = "1 2 3 4 5 6 " * 2 + row["prompt"]
    for options in ({}, {"torch_compile_backend": "counting_aot_eager"}):
        model = latent_model(family, base={"num_hidden_layers": 2})
        trainer = trainer_for(
            model, rows=rows, peft_config=lora(), max_steps=20, optim="sgd", latent_training="unrolled", **options
        )
        model.register_forward_pre_hook(lambda _, __, batch: widths.add(batch["prompt_ids"].shape[1]), with_kwargs=True)
        trainer.train()
        runs.append(([entry["loss"] for entry in trainer.state.log_history[:20]], model.state_dict()))
    assert_close(*runs, 1e-3)
    assert len(widths) > 2 == len({width + 2 > 16 for width in widths}) == len(GRAPHS)


def test_a_family_without_a_step_of_fixed_shapes_refuses_to_compile():
    with pytest.raises(ValueError, match="torch_compile needs.*lfm2"):
        trainer_for(latent_model("lfm2"), torch_compile=True)


def test_a_family_that_masks_by_the_place_in_its_cache_keeps_its_branches_apart():
    sizes = {"vocab_size": len(tokenizer()), "hidden_size": 16, "num_layers": 2, "num_heads": 2, "window_size": 20}
    config = AutoConfig.for_model("gpt_neo", attention_types=[[["global", "local"], 1]], **sizes)
    model = LatentForCausalLM.from_backbone(AutoModelForCausalLM.from_config(config), tokenizer())
    assert not trainer_for(model).objective.fast_paths.join_branches
