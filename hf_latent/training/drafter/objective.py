"""The loss of `ExitTrainer`. The maps learn the frozen model's top tokens, and the gates when the maps are right."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from ...model import LatentForCausalLM
from ...model.exits.attention import draft_logit, exit_states
from ...model.tensor_ops import log_softmax

# Below 1, since a draft is kept only if it is the very token that is chosen.
TARGET_TEMPERATURE = 0.5


def rank_tokens(model: LatentForCausalLM, rows: list[dict[str, Tensor]]) -> None:
    """The exit vocabulary: by the probability that the answers gave each token."""
    mass = torch.zeros(model.config.vocab_size)
    for row in rows:
        mass.index_add_(0, row["top_ids"].flatten(), row["top_logprobs"].flatten().exp())
    model.exit_vocab.ranking = mass.argsort(descending=True, stable=True).to(model.device)


def collate(rows: list[dict[str, Any]]) -> dict[str, Tensor]:
    """The rows' texts `[B, T]`, and for each answer token the flat position that predicts it and its targets."""
    ids = pad_sequence([torch.cat([row["prompt_ids"], row["top_ids"][:-1, 0]]) for row in rows], batch_first=True)
    starts = [index * ids.shape[1] + len(row["prompt_ids"]) - 1 for index, row in enumerate(rows)]
    return {
        "input_ids": ids,
        "positions": torch.cat(
            [start + torch.arange(len(row["top_ids"])) for start, row in zip(starts, rows, strict=True)]
        ),
        "for_gate": torch.cat([torch.full((len(row["top_ids"]),), row["for_gate"]) for row in rows]),
        **{name: torch.cat([row[name] for row in rows]) for name in ("top_ids", "top_logprobs")},
    }


class DraftObjective:
    """Make it once the exit vocabulary is ranked."""

    def __init__(self, model: LatentForCausalLM) -> None:
        with torch.no_grad():
            self.head = model.exit_head()
            # The head finds its shortest way at its first call.
            self.head(model.embed(torch.arange(2, device=model.device)))
        assert self.head.ids is not None
        # Each token's column in the exit vocabulary, or -1.
        self.columns = torch.full((model.config.vocab_size,), -1, device=model.device)
        self.columns[self.head.ids] = torch.arange(len(self.head.ids), device=model.device)
        self.right_and_asked = torch.zeros(2, device=model.device)

    def __call__(self, model: LatentForCausalLM, batch: dict[str, Tensor]) -> Tensor:
        """The mean over the answers' tokens, summed over the exits."""
        # The backbone's own `eval` would also swap every Hub kernel, at each update.
        nn.Module.train(model.backbone, False)
        columns, for_gate = self.columns[batch["top_ids"]], batch["for_gate"].float()
        targets = (batch["top_logprobs"] / TARGET_TEMPERATURE).softmax(-1) * (columns >= 0)
        losses = []
        for layer, states in exit_states(model.runner, model.config.exit_layers or [], batch["input_ids"]).items():
            mapped = model.exit_maps[str(layer)](states).flatten(0, 1)[batch["positions"]]
            log_probs = log_softmax(self.head(mapped))
            draft_cross_entropy = -(log_probs.gather(1, columns.clamp(min=0)) * targets).sum(1)
            top, choice = log_probs.detach().max(-1)
            is_right = (choice == columns[:, 0]).float()
            logit = draft_logit(model.exit_gate(layer), mapped, top.exp())
            gate_bce = F.binary_cross_entropy_with_logits(logit, is_right, reduction="none")
            losses.append(torch.lerp(draft_cross_entropy, gate_bce, for_gate).mean())
            self.right_and_asked += torch.stack([(is_right * for_gate).sum(), for_gate.sum()])
        return torch.stack(losses).sum()

    def pop_accuracy(self) -> dict[str, float]:
        """How often the drafts were right since the last call, on this rank's rows that the maps do not learn from."""
        right, asked = self.right_and_asked.tolist()
        nn.init.zeros_(self.right_and_asked)
        return {"draft_accuracy": right / asked} if asked else {}
