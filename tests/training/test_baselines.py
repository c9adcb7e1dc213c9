"""The chain-only and answer-only baselines, against Transformers' own loss on each row."""

import pytest
import torch
from torch.nn import functional as F

from ..helpers import (
    FAMILIES,
    assert_close,
    final_states,
    latent_model,
    loss_and_gradients,
    states_of,
    trainer_for,
    uneven_rows,
)
from .test_trainer import ChainMean


def ids(model, *texts):
    return [token for text in texts for token in model.tokenizer(text, add_special_tokens=False).input_ids]


def chain_of(model, row):
    return ids(model, "\n", *(text for step in row["steps"] for text in (step, "\n")))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("writes", [True, False], ids=["chain only", "answer only"])
def test_a_baselines_loss_and_gradients_are_those_of_plain_passes(family, writes):
    model, rows, losses = latent_model(family, num_latent_steps=0, cue="=>"), uneven_rows(), {}
    logs, gradients = loss_and_gradients(trainer_for(model, rows=rows, teacher_weight=int(writes), gate_weight=0), 3)
    for row in rows:
        prompt, answer = model.tokenizer(row["prompt"]).input_ids, [*ids(model, " " + row["completion"]), 1]
        name, chain = ("teacher", chain_of(model, row)) if writes and row["steps"] else ("answer", [])
        text = torch.tensor([*prompt, *chain, *model.config.cue_ids, *answer])
        taught = len(text) - len(prompt) if chain else len(answer)
        logits = model.backbone(text[None, :-1]).logits[0]
        losses.setdefault(f"loss/{name}", []).append(
            F.cross_entropy(logits[-taught:], text[-taught:], reduction="none")
        )
    means = {name: torch.cat(parts).mean() for name, parts in losses.items()}
    model.zero_grad()
    sum(means.values()).backward()
    assert logs == pytest.approx({name: mean.item() for name, mean in means.items()}, abs=1e-4)
    assert_close(gradients, {name: w.grad for name, w in model.named_parameters() if w.requires_grad}, 1e-3)


def test_a_users_term_gets_the_states_of_a_chain_only_models_chains():
    model, rows = latent_model(num_latent_steps=0), uneven_rows(4)
    states = states_of(trainer_for(model, rows=rows, extra_losses={"mine": (ChainMean(), 1)}))
    assert states.latent_states is None and states.distill_mask.tolist() == [bool(row["steps"]) for row in rows]
    for index, row in ((index, row) for index, row in enumerate(rows) if row["steps"]):
        prompt, chain, mask = model.tokenizer(row["prompt"]).input_ids, chain_of(model, row), states.chain_mask[index]
        assert states.chain_ids[index][mask].tolist() == chain
        expected = final_states(model, model.embed(torch.tensor(prompt + chain)))[len(prompt) :]
        assert_close(states.chain_states[index][mask], expected)
