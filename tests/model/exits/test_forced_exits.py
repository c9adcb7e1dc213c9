"""Exits in teacher-forced latents, against a reference that runs every layer over the whole row for each latent."""

import pytest
import torch
from torch.nn import functional as F
from transformers import AutoModel, DynamicCache

from hf_latent.data.tasks import generate_rows
from hf_latent.evaluation import predict
from hf_latent.model.backbone.structure import decoder_layers
from hf_latent.training.methods.teacher_forcing import terms

from ...helpers import (
    FAMILIES,
    QUESTIONS,
    assert_close,
    encode,
    generate,
    latent_model,
    logits_of,
    loss_and_gradients,
    scramble,
    trainer_for,
)

STEPS, DEPTH = 6, 4
ROWS = generate_rows("chain", size=8)


def with_exits(family="llama"):
    model = latent_model(
        family, num_latent_steps=STEPS, latent_exits=True, exit_layers=[0, 2], latent_training="teacher_forced"
    )
    scramble(model.latent_exits, model.halt_head, std=0.1)
    scramble(model.latent_exits.gates, std=0.2)
    return model


def guess_of(model, layer, states, prompt):
    """The head's code, halting logit, token logits and gate logit at `states` `[N, D]`, written out for one row."""
    head = model.latent_exits.maps[str(layer)]

    def normed(x):
        return (x - x.mean(-1, keepdim=True)) / (x.var(-1, keepdim=True, correction=0) + 1e-5).sqrt()

    x = head.input(normed((states - head.state_scaler.mean) / head.state_scaler.std))
    tokens = (model.get_input_embeddings()(prompt) - head.prompt_scaler.mean) / head.prompt_scaler.std
    keys, values = head.keys_and_values(normed(tokens)).chunk(2, -1)
    parts = (side.chunk(4, -1) for side in (head.query(normed(x)), keys + head.positions[: len(prompt)], values))
    x = x + head.output(torch.cat([(q @ k.T / 32**0.5).softmax(-1) @ v for q, k, v in zip(*parts, strict=True)], -1))
    features = torch.cat([hidden := F.gelu(head.hidden(normed(x))), x], -1)
    gate = model.latent_exits.gate(layer).gate_proj(F.rms_norm(features, features.shape[-1:], eps=1e-6))
    return normed(head.code(hidden)), head.ready(features)[:, 0], head.tokens(features), gate[:, 0]


@torch.no_grad()
def reference(model, question, threshold, halt_threshold=None):
    """The logits after the cue, and each latent's depth."""
    thinker, prompt, depths = model.thinker, encode(model, question).input_ids[0], []
    embeds = torch.cat([model.embed(prompt), thinker.start[None]])

    def layer_states():
        output = model.backbone(inputs_embeds=embeds[None], use_cache=False, output_hidden_states=True)
        return [states[0, -1] for states in output.hidden_states[1:]]

    latent, norm = thinker.projection(layer_states()[-1]), thinker.projection[-1]
    for count in range(1, STEPS + 1):
        embeds = torch.cat([embeds, latent[None]])
        states = layer_states()
        depth, latent, ready = DEPTH, thinker.projection(states[-1]), model.halt_head(states[-1])
        for layer in (2, 0) if count < STEPS else ():
            code, own_ready, _, gate = guess_of(model, layer, states[layer][None], prompt)
            if gate.sigmoid() > threshold:
                depth, latent, ready = layer + 1, code[0] * norm.weight + norm.bias, own_ready
        depths.append(depth)
        if halt_threshold is not None and ready.sigmoid() > halt_threshold:
            break
    embeds = torch.cat([embeds, thinker.end[None], model.embed(torch.tensor(model.config.cue_ids))])
    return model.backbone(inputs_embeds=embeds[None], use_cache=False).logits[0, -1], depths


@pytest.mark.parametrize("halt_threshold", [None, 0.8])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_row_gets_the_references_answer_in_a_batch_and_alone(family, halt_threshold):
    model, seen = with_exits(family), set()
    for threshold in (0.2, 0.7, 0.98):
        options = {"latent_exit_threshold": threshold, "halt_threshold": halt_threshold}
        together = generate(model, tokens=1, **options)
        for row, question in enumerate(QUESTIONS):
            (logits, depths), alone = (
                reference(model, question, threshold, halt_threshold),
                generate(model, question, 1, **options),
            )
            seen |= set(depths[:-1])
            depths += [0] * (STEPS - len(depths))
            assert together.latent_depths[row].tolist() == alone.latent_depths[0].tolist() == depths
            assert_close([logits_of(together)[row, 0], logits_of(alone)[0, 0]], [logits, logits], 2e-3)
    assert halt_threshold or len(seen) > 1


def test_the_later_layers_run_once_for_all_latents_that_exited():
    model, calls = with_exits(), []
    decoder_layers(model.backbone)[1].mlp.register_forward_hook(lambda *_: calls.append(1))
    generate(model, QUESTIONS[0], 1)
    counts = []
    for threshold in (None, 0.0):
        calls.clear()
        generate(model, QUESTIONS[0], 1, latent_exit_threshold=threshold, halt_threshold=None)
        counts.append(len(calls))
    assert counts == [STEPS + 1, 2]


@pytest.mark.parametrize("way", ["auto", "a cached prefix"])
def test_the_exits_read_the_whole_prompt_also_where_it_was_fed_in_parts(way):
    model, options = with_exits(), {"latent_exit_threshold": 0.0, "halt_threshold": None}
    expected = generate(model, QUESTIONS[1], 1, **options)
    if way == "auto":
        options |= {"reasoning": "auto", "min_confidence": 0.0}
    else:
        options["cache"] = DynamicCache(config=model.config)
        generate(model, "1 * 2 - 4 ?", 1, **options)
    assert_close(generate(model, QUESTIONS[1], 1, **options).latents, expected.latents, 1e-3)


def test_a_hook_replaces_the_latents_that_exits_make():
    model, options = with_exits(), {"latent_hook": lambda step, latents: latents * 0 + step, "halt_threshold": None}
    exiting, whole = (generate(model, latent_exit_threshold=value, **options) for value in (0.0, None))
    assert_close(logits_of(exiting), logits_of(whole), 1e-3)


@pytest.mark.slow
def test_each_exit_is_trained_on_the_next_latent_in_the_one_pass():
    trainer = trainer_for(with_exits(), rows=ROWS, latent_noise=0, step_decay=1, gate_weight=0)
    model, passes, losses = trainer.model, [], []
    decoder_layers(model.backbone)[0].mlp.register_forward_hook(lambda *_: passes.append(1))
    logs, _ = loss_and_gradients(trainer)
    assert (trainer.args.latent_training, len(passes)) == ("teacher_forced", 1)
    embed, encoder, norm = (
        model.get_input_embeddings(),
        model.extra_losses["step_encoder"],
        model.thinker.projection[-1],
    )
    for row in trainer.train_dataset:
        chunks = [torch.tensor(chunk[::-1]) for chunk in trainer.objective.method.latent_targets(row["step_ids"])]
        codes = torch.cat([encoder(embed(x)[None], x[None] >= 0, torch.tensor([i])) for i, x in enumerate(chunks)])
        parts = [embed(torch.tensor(row["prompt_ids"])), model.thinker.start[None], codes * norm.weight + norm.bias]
        states = model.backbone(inputs_embeds=torch.cat(parts)[None], output_hidden_states=True).hidden_states
        ready = torch.arange(len(codes)) == len(codes) - 1
        for layer in (0, 2):
            own, halts, tokens, gate = guess_of(
                model, layer, states[layer + 1][0, -len(codes) :], torch.tensor(row["prompt_ids"])
            )
            error = F.pad((own[:-1] - codes[1:]).square().mean(-1), (0, 1))
            is_right = (error < terms.CLOSE_ERROR) & ((halts > 0) == ready)
            decisions = [
                F.binary_cross_entropy_with_logits(logits, labels.float(), reduction="none")
                for logits, labels in ((halts, ready), (gate, is_right))
            ]
            for index, chunk in enumerate(chunks[1:]):
                weights = 0.7 ** torch.arange(len(chunk)).clamp(max=8)
                error[index] -= (tokens[index].log_softmax(-1)[chunk % 512] * weights).sum() / weights.sum()
            losses += (error + terms.DECISION_SHARE * sum(decisions)).tolist()
    assert logs["loss/latent_exit"] == pytest.approx(sum(losses) / len(losses), abs=1e-3)


@pytest.mark.slow
def test_a_teacher_forced_checkpoint_can_be_given_exits_and_keeps_them(tmp_path):
    trainer_for(latent_model(num_latent_steps=STEPS), rows=ROWS).model.save_pretrained(tmp_path / "plain")
    trainer = trainer_for(AutoModel.from_pretrained(tmp_path / "plain", latent_exits=True), rows=ROWS)
    trainer.train()
    trainer.save_model(tmp_path / "exits")
    loaded, options = AutoModel.from_pretrained(tmp_path / "exits"), {"latent_exit_threshold": 0.0, "max_new_tokens": 3}
    assert all(head.state_scaler.mean.any() for head in loaded.latent_exits.heads().values())
    assert (loaded.config.latent_training, loaded.config.format_version) == ("teacher_forced", 4)
    ours, theirs = (predict(model.eval(), QUESTIONS, **options) for model in (loaded, trainer.model))
    assert [one.token_ids for one in ours] == [one.token_ids for one in theirs] and ours[0].latent_depths[0] == 1


def test_muon_trains_an_exits_hidden_matrices_and_adamw_its_ends():
    trainer = trainer_for(with_exits(), rows=ROWS, use_muon=True)
    by_muon = set(trainer.create_optimizer().param_groups[0]["params"])
    for head in trainer.model.latent_exits.heads().values():
        names = {name.removesuffix(".weight") for name, weight in head.named_parameters() if weight in by_muon}
        assert names == {"input", "query", "keys_and_values", "output", "hidden"}
    assert by_muon.isdisjoint(trainer.model.thinker.parameters())
