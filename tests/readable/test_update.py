"""The one pass over readable latents: its values, its gradients and its cuts."""

from itertools import chain

import pytest
import torch
from torch.nn import functional as F

from hf_latent import LossTerm
from hf_latent.model.backbone.structure import decoder_layers
from hf_latent.model.readable.given import GivenChains
from hf_latent.training.methods.readable.passes import (
    HIGH_THRESHOLDS,
    RANDOM_CUTS,
    THRESHOLDS,
    draw_thresholds,
    find_hard_chains,
)

from ..helpers import FAMILIES, UNUSUAL, assert_close, loss_and_gradients, states_of, uneven_rows, with_random_lora
from ..training.test_teacher_forcing import assert_matches, token_by_token
from .models import decoder_after, gate_after, new_model, readable_trainer, stir, whole_pass


def stirred_trainer(family="llama", base=None, **options):
    trainer = readable_trainer(with_random_lora(new_model(family, base)), **{"gate_weight": 0} | options)
    stir(trainer.model.codec, 2)
    # So that some tokens are copied, and some cannot be written.
    trainer.model.codec.vocabulary[-3 + trainer.model.codec.count_tokens() :] = -1
    return trainer


def cut(model, prompt, written, thresholds):
    chunks = [[]]
    for end, threshold in enumerate(thresholds, 1):
        chunks[-1].append(written[end - 1])
        if len(chunks[-1]) == 16 or gate_after(model, prompt + written[:end], chunks[-1]) <= threshold:
            chunks.append([])
    assert chunks.pop() == [] and [*chain(*chunks)] == written
    return chunks


def is_hard(model, row):
    written = row["written_ids"]
    return len(written) < 2 * len(cut(model, row["prompt_ids"], written, [0.9] * (len(written) - 1) + [1]))


def row_by_row(trainer, step, bias, words=None):
    model, rows = trainer.model, list(trainer.train_dataset)
    head, decoded, makers, chains, owners, tokens, lengths = [], [], [], [], [], 0, set()
    for row in rows:
        prompt, written, answer = row["prompt_ids"], row["written_ids"], [*row["answer_ids"], 1]
        thresholds = draw_thresholds(trainer.data_collator([row]), step, torch.tensor(is_hard(model, row)))
        chunks = cut(model, prompt, written, thresholds)
        logits, states = whole_pass(model, prompt, chunks, answer[:-1])
        head.append(F.cross_entropy(logits, torch.tensor([chunk[0] for chunk in chunks] + answer), reduction="sum"))
        tokens, lengths = tokens + len(written + answer), lengths | set(map(len, chunks))
        own = [index for index, chunk in enumerate(chunks) for _ in chunk]
        for end, (index, following) in enumerate(zip(own, written[1:], strict=False), 1):
            text, so_far = prompt + written[:end], chunks[index][: own[:end].count(index)]
            state = 0.15 * states[index] + 0.85 * states[index].detach()
            shares, opening = decoder_after(model, state, text, so_far), gate_after(model, text, so_far)
            is_right = max(shares.keys() - {None}, key=shares.get) == following
            is_right = is_right and (words is None or {text[-1], following} <= words)
            decoded.append(
                -(shares.get(following, shares[None]) * (opening if is_right else 1 - opening)).log().float()
            )
        for first in range(0, len(chunks), 32):
            makers.append(states[: len(chunks)][first : first + 32])
            ahead = [[*chain(*chunks[at:])][: len(chunks[at]) + 4] for at in range(len(chunks))][first : first + 32]
            owners.append([index for index, matched in enumerate(ahead) for _ in matched])
            chains.append(model.get_input_embeddings()(torch.tensor([*chain(*map(reversed, ahead))])).detach())
    assert len(lengths) > 3 and len(makers) > len(rows)
    losses = {"answer": sum(head) / tokens, "chunk": sum(decoded) / len(decoded)}
    return losses | {"pmps": token_by_token(model.pmps, makers, chains, owners, bias)}


@pytest.mark.parametrize("family", [*FAMILIES, *(pytest.param(name, marks=pytest.mark.slow) for name in UNUSUAL)])
def test_the_one_pass_and_its_gradients_equal_a_row_by_row_reference(family):
    rows = uneven_rows(4)
    # Long enough for two of PMPS's windows.
    rows[0]["steps"] = (rows[0]["steps"] * 70)[:70]
    trainer = stirred_trainer(family, {"max_position_embeddings": 1024}, rows=rows, position_bias_start=1)
    logs, gradients = loss_and_gradients(trainer, step=8, total_steps=16)
    assert all(gradient.any() for name, gradient in gradients.items() if name.startswith("codec."))
    assert_matches(trainer, logs, gradients, row_by_row(trainer, 8, 0.5))


def test_in_prose_the_gate_learns_to_join_only_words():
    rows = [{"prompt": "ab 1+1 ab, ab", "steps": ["ab 1+1 ab, ab 1+1 ab"] * 24, "completion": "1"}]
    trainer = stirred_trainer(base={"max_position_embeddings": 1024}, rows=rows, position_bias_start=1)
    # The decoder copies, so that it is right in words and in sums.
    trainer.model.codec.head.bias.data[0] = 100
    unrestricted, _ = loss_and_gradients(trainer, step=8, total_steps=16)
    trainer.objective.method.only_words_merge = True
    logs, gradients = loss_and_gradients(trainer, step=8, total_steps=16)
    ids, decode = trainer.train_dataset[0]["written_ids"], trainer.model.tokenizer.decode
    words = {token for token in ids if decode(token).strip(" 1+")}
    assert_matches(trainer, logs, gradients, row_by_row(trainer, 8, 0.5, words))
    assert logs["loss/chunk"] != pytest.approx(unrestricted["loss/chunk"], abs=1e-3)


@pytest.mark.parametrize(
    ("options", "step", "moves"),
    [({}, 0, False), ({}, 7, False), ({}, 8, True), ({"pmps_delay": 0}, 0, True), ({"pmps_delay": 1}, 15, False)],
    ids=str,
)
def test_pmps_trains_its_prototypes_from_the_start_and_the_backbone_only_after_its_delay(options, step, moves):
    _, found = loss_and_gradients(stirred_trainer(**options), step=step, total_steps=16)
    _, without = loss_and_gradients(stirred_trainer(pmps_weight=0), step=step, total_steps=16)
    assert found["pmps.prototypes.weight"].any()
    moved = [name for name, gradient in without.items() if not torch.allclose(found[name], gradient, atol=1e-7)]
    assert any(name.startswith("backbone.") for name in moved) if moves else moved == []


def test_under_a_full_delay_pmps_changes_a_run_only_through_the_clipped_gradient_norm():
    def trained(**options):
        trainer = stirred_trainer(max_steps=4, max_grad_norm=0, chunk_threshold=0.7, **options)
        trainer.train()
        return {name: weight for name, weight in trainer.model.named_parameters() if not name.startswith("pmps.")}

    without = trained(pmps_weight=0)
    assert all(weight.equal(without[name]) for name, weight in trained(pmps_delay=1).items())
    assert not all(weight.equal(without[name]) for name, weight in trained().items())


def test_an_update_runs_each_layer_once_on_fewer_positions_than_the_chains_have():
    trainer, widths = stirred_trainer(), []
    block = next(decoder_layers(trainer.model.backbone)[0].children())
    block.register_forward_pre_hook(
        lambda _, __, kwargs: widths.append(kwargs["hidden_states"].shape[1]), with_kwargs=True
    )
    logs, _ = loss_and_gradients(trainer)
    assert (
        len(widths) == 1 and widths[0] <= max(trainer.train_dataset["length"]) and logs["chunk/tokens_per_latent"] > 1.3
    )


def test_with_nothing_merged_the_loss_is_the_stock_one_on_the_written_chain():
    trainer = readable_trainer(new_model(), gate_weight=0)
    total = count = 0
    for row in trainer.train_dataset:
        reply = [*row["written_ids"], *row["answer_ids"], 1]
        ids, labels = torch.tensor([[row["prompt_ids"] + reply], [[-100] * len(row["prompt_ids"]) + reply]])
        total, count = total + trainer.model.backbone(ids, labels=labels).loss.item() * len(reply), count + len(reply)
    logs, _ = loss_and_gradients(trainer)
    assert logs["chunk/tokens_per_latent"] == 1 and logs["loss/answer"] == pytest.approx(total / count, abs=1e-4)


@pytest.mark.parametrize("options", [{"batches": 3}, {"checkpointing": True}], ids=str)
def test_accumulation_and_checkpointing_change_no_gradient(options):
    # PMPS balances its codes within each micro-batch.
    trainer = stirred_trainer(pmps_weight=0, gate_weight=0.1)
    _, expected = loss_and_gradients(trainer)
    trainer.model.checkpoints_layers = options.get("checkpointing", False)
    assert_close(loss_and_gradients(trainer, options.get("batches", 1))[1], expected)


@pytest.mark.slow
def test_a_chain_that_hardly_merges_counts_as_hard():
    trainer, seen = stirred_trainer(rows=uneven_rows(8)), set()
    model, rows = trainer.model, list(trainer.train_dataset)
    batch = trainer.data_collator(rows)
    model.codec.gate.output.bias.data -= 4
    for _ in range(16):
        model.codec.gate.output.bias.data += 0.5
        expected = [hard for row in rows for hard in [is_hard(model, row)] * len(row["written_ids"])]
        assert find_hard_chains(GivenChains(model.codec, model.runner, batch), batch).tolist() == expected
        seen.add(frozenset(expected))
    assert {True, False} in seen


@pytest.mark.parametrize("hard, thresholds", [(False, THRESHOLDS), (True, HIGH_THRESHOLDS)])
def test_rows_draw_every_threshold_and_a_few_cuts_at_random(hard, thresholds):
    trainer = readable_trainer(new_model())
    batch = trainer.data_collator([trainer.train_dataset[0]])
    drawn = torch.stack([draw_thresholds(batch, step, torch.tensor(hard)) for step in range(2000)])
    own = drawn.amin(1)
    for threshold in set(thresholds):
        assert (own == threshold).float().mean() == pytest.approx(thresholds.count(threshold) / 10, abs=0.03)
    assert (drawn[own < 1, :-1] == 1).float().mean() == pytest.approx(RANDOM_CUTS, abs=0.01) and drawn[:, -1].eq(
        1
    ).all()


@pytest.mark.slow
def test_a_chain_of_thousands_of_tokens_is_trained_whole():
    rows = [{"prompt": "1 ?", "steps": [" ".join(str(number % 7) for number in range(3000))], "completion": "2"}]
    trainer = stirred_trainer(base={"max_position_embeddings": 4096}, rows=rows, max_length=4096)
    assert len(states_of(trainer).chunks.offsets) > 3000 and trainer.model.config.num_latent_steps > 3000
    assert trainer.train().training_loss > 0


def test_an_extra_term_reads_the_latents_as_they_were_fed():
    class Mine(LossTerm):
        passes = ("student",)

        def forward(self, states):
            return states.latent_states.mean(), {}

    states = states_of(stirred_trainer(extra_losses={"mine": (Mine(), 1.0)}))
    assert_close(states.latents[states.latent_mask], states.chunks.latents)
    assert len(states.latent_mask.sum(1).unique()) > 2 and not states.latent_states[~states.latent_mask].any()


@pytest.mark.parametrize(("options", "steps"), [({}, [0, 4]), ({"exit_weight": 0.1}, [0, 1, 2, 3, 4, 5])])
def test_token_exits_train_on_every_fourth_update_unless_they_move_the_backbone(options, steps):
    trainer = stirred_trainer(gate_weight=0.1, **options)
    updates = [loss_and_gradients(trainer, step=step, total_steps=8) for step in range(6)]
    assert [step for step, (logs, _) in enumerate(updates) if "loss/gate" in logs] == steps
    assert updates[1][1].keys() == updates[0][1].keys()
