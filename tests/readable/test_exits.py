"""The exit inside readable latents, against a reference that runs every layer for each latent of one row."""

from itertools import chain

import pytest
import torch
from torch.nn import functional as F
from transformers import AutoModel

from hf_latent.evaluation import predict
from hf_latent.evaluation.calibration.thresholds import calibrate
from hf_latent.model.backbone.structure import decoder_layers

from ..helpers import (
    FAMILIES,
    QUESTIONS,
    assert_close,
    encode,
    generate,
    logits_of,
    loss_and_gradients,
    scramble,
    states_of,
    trainer_for,
    uneven_rows,
)
from .models import (
    ROWS,
    decoder_after,
    fed,
    gate_after,
    latent_of,
    listed,
    new_model,
    readable_trainer,
    stir,
    whole_pass,
    with_exit,
)


def exit_after(model, prompt, chunks):
    """The gate's probability, the logits by token, and the decoder's state."""
    head, embeds = model.latent_exits.maps["0"], model.get_input_embeddings()(torch.tensor([prompt]))
    inputs = torch.cat([embeds, torch.stack([latent_of(model, chunk) for chunk in chunks])[None]], dim=1)
    early = model.backbone(inputs_embeds=inputs, use_cache=False, output_hidden_states=True).hidden_states[1]
    codes, other, features = (x[0, 0] for x in head(early[:, -1:], head.read(embeds, torch.ones(1, len(prompt)) > 0)))
    logits = dict(zip(model.codec.vocabulary.tolist(), head.tokens(features), strict=True)) | {None: other}
    logits.pop(-1, None)
    opening = model.latent_exits.gates["0"].gate_proj(F.rms_norm(features, features.shape, eps=1e-6))[0].sigmoid()
    return opening, logits, codes * model.codec.state_scaler.std + model.codec.state_scaler.mean


def best(scores):
    return max(scores.keys() - {None}, key=scores.get)


def think(model, prompt, threshold):
    """Each chunk, and whether it was written from the exit."""
    chunks, exits, text, cue = [], [], [], model.config.cue_ids

    def has_ended():
        return text[-len(cue) :] == cue or text[-1:] == [model.tokenizer.eos_token_id]

    while len(chunks) < model.config.num_latent_steps and not has_ended():
        logits, states = whole_pass(model, prompt, chunks)
        opening, own, state = exit_after(model, prompt, chunks) if chunks else (0, None, None)
        exits.append(opening > threshold)
        token, state = (best(own), state) if exits[-1] else (int(logits[-1].argmax()), states[-1])
        chunks.append(chunk := [token])
        text.append(token)
        while len(chunk) < 16 and not has_ended() and gate_after(model, prompt + text, chunk) > 0.4:
            shares = decoder_after(model, state, prompt + text, chunk)
            if shares[token := best(shares)] <= 0.4:
                break
            chunk.append(token)
            text.append(token)
    return chunks, [bool(one) for one in exits]


@pytest.mark.slow
@pytest.mark.parametrize(("family", "threshold"), [("llama", 0.0), *((family, 0.5) for family in FAMILIES)])
@torch.no_grad()
def test_each_row_thinks_as_the_reference_and_its_answer_sees_the_cache_of_full_depth(family, threshold):
    model, seen = with_exit(family), set()
    batch = generate(model, latent_exit_threshold=threshold)
    for row, question in enumerate(QUESTIONS):
        prompt = model.tokenizer(question).input_ids
        alone = generate(model, [question], latent_exit_threshold=threshold)
        chunks, exits = think(model, prompt, threshold)
        logits, states = whole_pass(model, prompt, fed(model, chunks), batch.sequences[row, -6:-1].tolist())
        for output, index in ((batch, row), (alone, 0)):
            assert listed(output.thought_ids)[index] == chunks
            depths = [1 if one else model.runner.depth for one in [*exits[1:], False]]
            assert output.latent_depths[index, : len(chunks)].tolist() == depths
            assert_close(logits_of(output)[index], logits[-6:], 1e-3)
            assert_close(output.latent_states[index, : len(chunks)], states[1 : 1 + len(chunks)], 1e-3)
        seen |= set(exits[1:])
    assert True in seen


def test_no_layer_runs_a_latent_twice_and_the_later_ones_take_them_together():
    model, widths = with_exit(), {0: [], 1: []}
    for layer, found in widths.items():
        mlp = decoder_layers(model.backbone)[layer].mlp
        mlp.register_forward_hook(lambda _, inputs, __, found=found: found.append(inputs[0].shape[1]))
    count = int(generate(model, QUESTIONS[:1], 1, latent_exit_threshold=0.0).latent_counts)
    assert count > 2 and sum(widths[0]) == sum(widths[1]) and len(widths[1]) == len(widths[0]) - count + 1


def test_sampled_and_scored_thoughts_keep_full_depth():
    model = with_exit()
    model.config.latent_exit_threshold, inputs = 0.0, encode(model)
    output = model.generate(**inputs, do_sample=True, return_dict_in_generate=True)
    assert set(output.latent_depths.unique().tolist()) <= {0, model.runner.depth}
    answers = torch.tensor([[5, 6]] * len(QUESTIONS))
    scored = model.score(inputs.input_ids, answers, inputs.attention_mask).thought_ids
    assert listed(scored) == listed(generate(model, latent_exit_threshold=None).thought_ids)
    assert listed(scored) != listed(generate(model).thought_ids)
    with pytest.raises(ValueError, match="scored at full depth"):
        model.score(inputs.input_ids, answers, inputs.attention_mask, latent_exit_threshold=0.5)


def test_the_exits_loss_equals_a_row_by_row_reference_and_leaves_the_backbone_alone():
    options = {"rows": uneven_rows(4), "gate_weight": 0}
    trainer = readable_trainer(model := new_model(latent_exits=True, exit_layers=[0]), **options)
    stir(model.codec, 2)
    scramble(model.latent_exits.gates, std=0.1)
    (logs, gradients), offsets = loss_and_gradients(trainer), iter(states_of(trainer).chunks.offsets.tolist())
    total, count, labels = 0, 0, set()
    for row in trainer.train_dataset:
        prompt, chunks = row["prompt_ids"], []
        for token in row["written_ids"]:
            chunks += [[]] * (next(offsets) == 0)
            chunks[-1] = [*chunks[-1], token]
        (logits, states), count = whole_pass(model, prompt, chunks), count + len(row["written_ids"]) - 1
        for index, chunk in enumerate(chunks[1:], 1):
            opening, own, state = exit_after(model, prompt, chunks[:index])
            total += torch.stack([*own.values()]).logsumexp(0) - own[chunk[0]]
            is_right = logits[index, best(own)].exp() > 0.3 * logits[index, [*own.keys() - {None}]].exp().max()
            for end, token in enumerate(chunk[1:], 1):
                text = [*prompt, *chain(*chunks[:index]), *chunk[:end]]
                early, full = (decoder_after(model, x, text, chunk[:end]) for x in (state, states[index]))
                total -= early[token].log()
                is_right &= best(early) == token or best(full) != token
            total -= (opening if is_right else 1 - opening).log()
            labels.add(bool(is_right))
    assert labels == {True, False} and logs["loss/latent_exit"] == pytest.approx(total.item() / count, rel=1e-4)
    assert all(gradient.any() for name, gradient in gradients.items() if name.startswith("latent_exits."))
    trainer.objective.weights["latent_exit"] = 0
    without = {name: x for name, x in loss_and_gradients(trainer)[1].items() if name.startswith("backbone.")}
    assert_close({name: gradients[name] for name in without}, without)


@pytest.mark.slow
def test_a_trained_model_learns_an_exit_that_is_saved_calibrated_and_keeps_its_thoughts(checkpoint, tmp_path):
    model = AutoModel.from_pretrained(checkpoint, latent_exits=True, exit_layers=[0])
    settings = {"max_steps": 60, "learning_rate": 2e-3, "gate_weight": 0, "logging_steps": 1000}
    (trainer := trainer_for(model, tmp_path, ROWS[:3], chunk_threshold=0.7, **settings)).train()
    trainer.save_model()
    model = AutoModel.from_pretrained(tmp_path)
    plain, early = (predict(model, ROWS[:3], latent_exit_threshold=value) for value in (None, 0.5))
    assert [(one.answer, "".join(one.thoughts)) for one in early] == [(x.answer, "".join(x.thoughts)) for x in plain]
    assert 1 in {depth for one in early for depth in one.latent_depths}
    trials = calibrate(model, ROWS[:3] * 4, tolerance=0.5, confidence=0.5).trials
    assert any(trial.holds and trial.setting.latent_exit_threshold for trial in trials)
    assert all(trial.setting.halt_threshold is None for trial in trials)


ONLY_THE_EXIT = {"answer_weight": 0, "chunk_weight": 0, "pmps_weight": 0, "gate_weight": 0, "chunk_threshold": 0.7}


@pytest.mark.slow
@pytest.mark.parametrize("use_muon", [False, True])
def test_an_exit_that_learns_alone_changes_no_other_weight(checkpoint, tmp_path, use_muon):
    model = AutoModel.from_pretrained(checkpoint, latent_exits=True, exit_layers=[0])
    before = {name: value.clone() for name, value in model.state_dict().items()}
    rows = [row | {"steps": ["a b c d"]} for row in ROWS[:3]]
    trainer = trainer_for(model, tmp_path, rows, max_steps=3, learning_rate=1e-2, use_muon=use_muon, **ONLY_THE_EXIT)
    # DDP needs a gradient for each weight that trains.
    assert loss_and_gradients(trainer)[1].keys() == {name for name, x in model.named_parameters() if x.requires_grad}
    trainer.train()
    after = model.state_dict()
    assert {name.split(".")[0] for name in before if not before[name].equal(after[name])} == {"latent_exits"}


@pytest.mark.slow
def test_an_exit_learns_alone_only_on_a_trained_model_and_without_decay(checkpoint, tmp_path):
    for way in (None, "readable"):
        with pytest.raises(ValueError, match="answer_weight is 0"):
            model = new_model(latent_exits=True, exit_layers=[0], latent_training=way)
            readable_trainer(model, tmp_path, max_steps=1, **ONLY_THE_EXIT).train()
    model = AutoModel.from_pretrained(checkpoint, latent_exits=True, exit_layers=[0])
    with pytest.raises(ValueError, match="weight_decay would shrink"):
        trainer_for(model, tmp_path, ROWS[:3], weight_decay=0.1, **ONLY_THE_EXIT)
