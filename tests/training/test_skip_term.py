"""The skip term against what skipped decoding really computes."""

import pytest
import torch

from hf_latent.training.methods.token_exits.terms import generated, skipped_outputs

from ..helpers import (
    FAMILIES,
    assert_close,
    exit_tokens,
    generate,
    latent_model,
    logits_of,
    loss_and_gradients,
    scramble,
    states_of,
    uneven_rows,
    unrolled_trainer,
    with_random_lora,
    with_random_ranking,
)


def model_with_exits(family="llama", **config):
    model = with_random_lora(latent_model(family, exit_threshold=0.6, **config))
    scramble(model.exit_gates, std=0.5)
    scramble(model.exit_maps, std=0.1)
    return with_random_ranking(model)


@torch.no_grad()
def forced_logits(model, question, ids, **options):
    """The logits and depths of `generate`, when it is made to write `ids`."""
    start = len(model.tokenizer(question).input_ids)
    allowed = {"prefix_allowed_tokens_fn": lambda _, written: [ids[len(written) - start]]}
    output = generate(model, question, len(ids), **allowed, **options)
    return logits_of(output)[0], output.exit_depths[0]


@pytest.mark.parametrize(("family", "latents"), [*((family, 2) for family in FAMILIES), ("llama", 0)])
def test_the_term_is_the_divergence_of_skipped_decoding_from_full_depth(family, latents):
    model, rows = model_with_exits(family, num_latent_steps=latents), uneven_rows(4)
    trainer = unrolled_trainer(model, rows=rows, skip_weight=1, exit_weight=1, exit_sample_size=1000)
    logs = loss_and_gradients(trainer)[0]
    # The gate term is the gates' cross-entropy plus the exit term. The skip term holds that cross-entropy too.
    logged = logs["loss/skip"] - (logs["loss/gate"] - logs["loss/exit"])
    states = states_of(trainer)
    divergences, depths = [], set()
    for name, reasoning in (("answer", "latent"), ("teacher", "explicit")):
        branch = states.branches[name]
        for row, labels, skipped in zip(rows, branch.labels, *skipped_outputs(model.eval(), [branch]), strict=True):
            if ids := labels[labels >= 0].tolist():
                logits, used = forced_logits(model, row["prompt"], ids, reasoning=reasoning, early_exit="skip")
                full = forced_logits(model, row["prompt"], ids, reasoning=reasoning)[0].log_softmax(-1)
                assert_close(model.readout(skipped[labels >= 0]), logits, 1e-3)
                divergences += (full.exp() * (full - logits.log_softmax(-1))).sum(-1)[1:].tolist()
                depths |= set(used.tolist())
    assert len(depths) > 2
    assert logged == pytest.approx(sum(divergences) / len(divergences), abs=1e-3)


def test_with_an_exit_vocabulary_the_term_is_taken_within_it_for_every_token():
    model = model_with_exits(num_latent_steps=0, exit_vocab_size=40)
    trainer = unrolled_trainer(model, skip_weight=1, exit_weight=1, exit_sample_size=1000)
    logs, allowed, divergences = loss_and_gradients(trainer)[0], exit_tokens(model), []
    states = states_of(trainer)
    for branch in states.branches.values():
        full, skipped = (
            model.readout(x[generated(branch.labels)])
            for x in (branch.hidden_states[-1], *skipped_outputs(model, [branch]))
        )
        gaps = full[:, allowed].log_softmax(-1) - skipped[:, allowed].log_softmax(-1)
        divergences.append((full.softmax(-1)[:, allowed] * gaps).sum(-1))
    logged = logs["loss/skip"] - (logs["loss/gate"] - logs["loss/exit"])
    assert logged == pytest.approx(torch.cat(divergences).mean().item(), abs=1e-4) and logged > 0.01


def test_the_term_moves_the_adapters_and_maps_also_under_checkpointing_and_accumulation():
    others = ("answer", "teacher", "distill", "pmps", "step_target", "gate", "decisiveness")
    model = model_with_exits()
    trainer = unrolled_trainer(model, skip_weight=1, **{f"{name}_weight": 0 for name in others})
    logs, gradients = loss_and_gradients(trainer)
    assert gradients["exit_maps.0.weight"].any() and gradients["exit_gates.0.gate_proj.weight"].any()
    assert gradients["backbone.model.layers.3.self_attn.k_proj.lora_A.default.weight"].any()
    model.activation_checkpointing_enable()
    assert_close(loss_and_gradients(trainer, 4), (logs, gradients))
