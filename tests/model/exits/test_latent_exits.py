"""Exits inside latent steps, against a reference that computes every layer and masks."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModel

from hf_latent.evaluation import calibrate, predict
from hf_latent.evaluation.calibration import thresholds
from hf_latent.evaluation.inspection import inspect
from hf_latent.model.backbone.structure import decoder_layers
from hf_latent.training.methods.unrolled.passes import random_exits

from ...helpers import (
    FAMILIES,
    QUESTIONS,
    assert_close,
    encode,
    final_states,
    generate,
    latent_model,
    logits_of,
    loss_and_gradients,
    scramble,
    states_of,
    uneven_rows,
    unrolled_trainer,
    with_random_halting,
    with_random_lora,
)

EXITING = {"latent_exit_threshold": 0.6}


def with_latent_exits(family="llama", build=latent_model):
    model = build(family, num_latent_steps=4, latent_exits=True)
    scramble(model.latent_exits.gates, std=0.5)
    scramble(model.latent_exits.maps, std=0.1)
    return model


def masked_reference(model, ids, leaves, steps=4):
    """The logits after the cue, the latents' states and their depths. `leaves(step, layer, state)` decides."""
    layers, exits = decoder_layers(model.backbone), model.latent_exits
    embeds, states, depths = torch.cat([model.embed(ids), model.thinker.start[None]]), [], {}
    first = len(embeds)

    def mask(index):
        def hook(module, args, output):
            output = output.clone()
            for place in range(first, min(first + steps, first + 3, output.shape[1])):
                if depths.get(place, 4) <= index:
                    output[0, place] = args[0][0, place]
                elif index < 3 and leaves(place - first, index, output[0, place]):
                    depths[place] = index + 1
                if index == 3 and place in depths:
                    frozen = output[0, place].clone()
                    output[0, place] = frozen + frozen @ exits.maps[str(depths[place] - 1)].weight.T
            return output

        return hook

    handles = [layer.register_forward_hook(mask(index), prepend=True) for index, layer in enumerate(layers)]
    for _ in range(steps):
        embeds = torch.cat([embeds, model.thinker.projection(final_states(model, embeds)[-1:])])
        states.append(final_states(model, embeds)[-1])
    embeds = torch.cat([embeds, model.thinker.end[None], model.embed(torch.tensor(model.config.cue_ids))])
    logits = model.backbone(inputs_embeds=embeds[None], use_cache=False).logits[0, -1]
    for handle in handles:
        handle.remove()
    return logits, torch.stack(states), [depths.get(first + step, 4) for step in range(steps)]


def by_the_gates(model):
    def leaves(step, layer, state):
        normed = state / (state.square().mean() + 1e-6).sqrt()
        return model.latent_exits.gates[str(layer)](normed)[2] > 0.6

    return leaves


@pytest.mark.parametrize("family", FAMILIES)
def test_generate_and_score_match_the_masked_reference(family):
    model = with_latent_exits(family)
    output, batch = generate(model, tokens=1, **EXITING), encode(model)
    scored = model.score(batch.input_ids, output.sequences[:, -1:], batch.attention_mask, **EXITING)
    assert len(output.latent_depths[:, :-1].unique()) > 1
    for row, question in enumerate(QUESTIONS):
        logits, states, depths = masked_reference(model, encode(model, question).input_ids[0], by_the_gates(model))
        alone = generate(model, question, 1, **EXITING)
        assert output.latent_depths[row].tolist() == alone.latent_depths[0].tolist() == depths
        assert_close([logits_of(output)[row, 0], logits_of(alone)[0, 0]], [logits, logits], 1e-3)
        assert_close(output.latent_states[row], states, 1e-3)
        assert_close(scored.logprobs[row, 0], logits.log_softmax(-1).max(), 1e-3)


def test_with_halting_each_row_of_a_batch_gets_what_it_would_alone():
    model = with_latent_exits(build=with_random_halting)
    output = generate(model, tokens=1, halt_threshold=0.5, **EXITING)
    assert len(output.latent_counts.unique()) > 1
    for row, (question, count) in enumerate(zip(QUESTIONS, output.latent_counts.tolist(), strict=True)):
        logits, _, depths = masked_reference(model, encode(model, question).input_ids[0], by_the_gates(model), count)
        assert output.latent_depths[row].tolist() == depths + [0] * (4 - count)
        assert_close(logits_of(output)[row, 0], logits, 1e-3)


def test_they_are_off_until_asked_for_and_then_save_arithmetic():
    model, flops = with_latent_exits(), []
    # A layer's first skip finds out which projections it needs.
    generate(model, QUESTIONS[0], 1, latent_exit_threshold=0.0)
    for options, depths in (({}, [4, 4, 4, 4]), ({"latent_exit_threshold": 0.0}, [1, 1, 1, 4])):
        with FlopCounterMode(display=False) as counter:
            assert generate(model, QUESTIONS[0], 1, **options).latent_depths.tolist() == [depths]
        flops.append(counter.get_total_flops())
    assert flops[0] - flops[1] > 9 * 2 * 3 * 32 * 48


@pytest.mark.slow
@pytest.mark.parametrize("checkpointing", [False, True])
def test_training_with_random_exits_has_the_states_and_gradients_of_the_masked_reference(checkpointing):
    model = with_random_lora(with_latent_exits())
    trainer = unrolled_trainer(model)
    model.train().checkpoints_layers = checkpointing
    rows = list(trainer.train_dataset)
    states = states_of(trainer)
    assert states.latent_exits.unique().tolist() == [-1, 0, 1, 2]
    expected = [
        masked_reference(model, torch.tensor(row["prompt_ids"]), lambda step, layer, _, at=at: at[step] == layer)[1]
        for row, at in zip(rows, states.latent_exits, strict=True)
    ]
    assert_close(states.latent_states, torch.stack(expected), 1e-3)
    weights = [*model.latent_exits.maps.parameters(), model.thinker.start]
    ours, theirs = (torch.autograd.grad(x.sin().sum(), weights) for x in (states.latent_states, torch.stack(expected)))
    assert_close(ours, theirs, 1e-2)


def test_a_rows_random_exits_do_not_depend_on_its_batch_and_change_with_the_update():
    trainer = unrolled_trainer(with_latent_exits(), rows=uneven_rows(64))
    rows = list(trainer.train_dataset)
    whole, later = (random_exits(trainer.data_collator(rows), trainer.model.config, step) for step in (5, 6))
    assert torch.equal(
        whole, torch.cat([random_exits(trainer.data_collator([row]), trainer.model.config, 5) for row in rows])
    )
    assert 0.35 < (whole < 0).float().mean() < 0.65 and 0.2 < (whole == later).float().mean() < 0.6
    assert_close(*(loss_and_gradients(trainer, batches)[0]["loss/latent_exit"] for batches in (1, 4)))


@pytest.mark.slow
def test_a_gate_learns_that_an_exit_before_idle_layers_is_safe():
    model = latent_model(num_latent_steps=3, latent_exits=True, exit_layers=[0, 2])
    scramble(model.backbone.model.layers[3].mlp.down_proj, model.backbone.model.layers[3].self_attn.o_proj, std=0.0)
    off = {f"{term}_weight": 0 for term in ("answer", "teacher", "distill", "pmps", "step_target", "gate")}
    (trainer := unrolled_trainer(model, rows=uneven_rows(64), max_steps=40, learning_rate=0.1, **off)).train()
    states = states_of(trainer)
    first, last = (
        model.latent_exits.gates[str(layer)].layer_confidence(states.latent_layers[0][layer]).mean() for layer in (0, 2)
    )
    assert 0.5 < first < last - 0.05 and last > 0.9


def test_calibration_tests_them_and_stores_the_choice(monkeypatch, tmp_path):
    model = latent_model(latent_exits=True, exit_layers=[2])
    scramble(model.backbone.model.layers[3].mlp.down_proj, model.backbone.model.layers[3].self_attn.o_proj, std=0.0)
    model.latent_exits.gates["2"].gate_proj.bias.data.fill_(2.5)

    def clocked(*args, **options):
        predictions = predict(*args, **options)
        for one in predictions:
            one.seconds = sum(one.latent_depths)
        return predictions

    monkeypatch.setattr(thresholds, "predict", clocked)
    monkeypatch.setattr(thresholds, "TIMED_REPEATS", 1)
    result = calibrate(model, [f"{n % 6} + {n // 6} ?" for n in range(30)], 0.2, max_new_tokens=2, batch_size=30)
    # Neither halting nor any token's gate fires, so they are in no mix.
    assert {trial.setting[:3] for trial in result.trials if trial.setting.early_exit != "verified"} == {
        ("off", None, None)
    }
    result.apply(model.config)
    model.save_pretrained(tmp_path)
    loaded = AutoModel.from_pretrained(tmp_path)
    assert loaded.config.latent_exit_threshold == 0.9
    assert predict(loaded, QUESTIONS[:1], max_new_tokens=1)[0].latent_depths == [3, 3, 4]
    assert AutoModel.from_pretrained(tmp_path, latent_exits=False, latent_exit_threshold=None).latent_exits is None


def test_inspect_reads_each_latent_where_it_left():
    model = with_latent_exits()
    inspection = inspect(model, [{"prompt": QUESTIONS[1], "steps": ["2"]}], max_new_tokens=2, **EXITING)
    _, states, depths = masked_reference(model, encode(model, QUESTIONS[1]).input_ids[0], by_the_gates(model))
    question = inspection.questions[0]
    assert question.latent_depths == depths and f"z1 · {depths[0]} layers" in inspection.to_html("")
    assert_close(
        torch.tensor([top[0][1] for top in question.latents]), model.backbone.lm_head(states).softmax(-1).amax(-1)
    )


def test_a_checkpoint_without_them_can_be_given_them(tmp_path):
    latent_model().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="latents have no exits"):
        generate(AutoModel.from_pretrained(tmp_path), **EXITING)
    assert (generate(AutoModel.from_pretrained(tmp_path, latent_exits=True), **EXITING).latent_depths == 4).all()


@pytest.mark.parametrize(
    ("refused", "message"),
    [
        (lambda: latent_model(latent_exits=True, latent_iterations=2), "sequential latents"),
        (lambda: latent_model("lfm2", latent_exits=True), "lfm2 has no exits"),
        (lambda: unrolled_trainer(latent_model(latent_exits=True, num_latent_steps=1)), "2 or more latents"),
        (lambda: unrolled_trainer(with_latent_exits(), torch_compile=True), "latent step has no exits"),
        (lambda: with_latent_exits().generate_batch([[3, 4]], **EXITING), "cannot honour latent_exit_threshold"),
    ],
)
def test_they_are_refused_where_they_cannot_run(refused, message):
    with pytest.raises(ValueError, match=message):
        refused()
