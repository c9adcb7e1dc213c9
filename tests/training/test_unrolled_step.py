"""The unrolled training step's passes and waits, and its compiled latent step."""

import runpy
from pathlib import Path

import pytest
import torch

from hf_latent.training.methods.unrolled import compiled, method

from ..helpers import (
    FAMILIES,
    assert_close,
    latent_model,
    lora,
    loss_and_gradients,
    uneven_rows,
    unrolled_trainer,
    with_random_lora,
)

count = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/support/step_counts.py"))["count"]
GRAPHS = []
WIDE_WINDOW = {"mistral": {"sliding_window": 100}, "gemma3_text": {"sliding_window": 100}}


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_the_cached_pass_and_the_step_of_fixed_shapes_give_the_gradients_of_the_plain_pass(family, monkeypatch):
    steps = []
    monkeypatch.setattr(method, "compiled_step", lambda *_: steps.append(1) or compiled.recorded_latent_step)
    model = with_random_lora(latent_model(family, base=WIDE_WINDOW.get(family)))
    trainer = unrolled_trainer(model, exit_weight=1, coconut_weight=1)
    assert trainer.objective.method.caches and trainer.objective.leaves_out_padding
    cached, fixed = (
        loss_and_gradients(trainer),
        loss_and_gradients(unrolled_trainer(model, exit_weight=1, coconut_weight=1, torch_compile=True)),
    )
    trainer.objective.method.caches = trainer.objective.leaves_out_padding = False
    assert_close([cached, fixed], [loss_and_gradients(trainer)] * 2, 1e-3)
    assert steps


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_an_update_makes_a_pass_for_each_latent_four_more_and_waits_twice(micro_batches):
    # The prompts have one length, since Transformers' mask code waits at each pass over padded ones.
    rows = [row | {"prompt": "3 + 5 ?"} for row in uneven_rows()]
    trainer = unrolled_trainer(model := latent_model(num_latent_steps=5), rows=rows, peft_config=lora(), exit_weight=1)
    collated = [trainer.data_collator(list(trainer.train_dataset)) for _ in range(micro_batches)]

    def update():

        batches, plan = trainer.get_batch_samples(iter(collated), micro_batches, torch.device("cpu"))
        for batch in batches:
            trainer.training_step(model, batch, plan)
        trainer._get_grad_norm(model)

    counts = count(update, model.backbone.model.layers[0].input_layernorm)
    assert (counts["passes"], counts["waits"]) == (9 * micro_batches, 2)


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
        unrolled_trainer(model).train()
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
        trainer = unrolled_trainer(model, rows=rows, peft_config=lora(), max_steps=20, optim="sgd", **options)
        model.register_forward_pre_hook(lambda _, __, batch: widths.add(batch["prompt_ids"].shape[1]), with_kwargs=True)
        trainer.train()
        runs.append(([entry["loss"] for entry in trainer.state.log_history[:20]], model.state_dict()))
    assert_close(*runs, 1e-3)
    assert len(widths) > 2 == len({width + 2 > 16 for width in widths}) == len(GRAPHS)


def test_a_family_without_a_step_of_fixed_shapes_refuses_to_compile():
    with pytest.raises(ValueError, match="torch_compile needs.*lfm2"):
        unrolled_trainer(latent_model("lfm2"), torch_compile=True)
