"""Encoded rows to one batch of tensors. Prompts are padded on the left, and everything after them on the right.

    shared    prompt without its last token
    teacher   last prompt token | steps               | cue answer
    student   last prompt token | START z1 ... zN END | cue answer

Each branch feeds the prompt's last token itself, so that it owns the state which predicts its first token.
What follows that token is the model's `ReplyLayout`, with the chain or with the latents.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...data.encoding import Encoder

IGNORED = -100


def pad(rows: list[list[Any]], value: float, left: bool = False) -> Tensor:
    width = max(1, *map(len, rows))
    array = np.full((len(rows), width), value, dtype=np.float32 if isinstance(value, float) else np.int64)
    for line, row in zip(array, rows, strict=True):
        line[slice(width - len(row), None) if left else slice(len(row))] = row
    return torch.from_numpy(array)


def mask_of(rows: list[list[int]], left: bool = False) -> Tensor:
    return pad([[1] * len(row) for row in rows], 0, left)


def generated(labels: Tensor) -> Tensor:
    """The positions that are fed a generated token. The first labelled one belongs to the full-depth prefill."""
    labelled = labels != IGNORED
    return labelled & (labelled.cumsum(1) > 1)


@dataclass
class Collator:
    encoder: Encoder
    eos_id: int
    num_latent_steps: int
    writes_chains: bool
    drop_last_step: bool
    # Each takes the rows and this collator, and returns more tensors for the batch.
    additions: Sequence[Callable[..., dict[str, Tensor]]] = ()

    def __call__(self, rows: list[dict[str, Any]]) -> dict[str, Tensor]:
        prompts = [row["prompt_ids"] for row in rows]
        heads, answers = [prompt[:-1] for prompt in prompts], [row["answer_ids"] for row in rows]
        batch = {
            "prompt_ids": pad(heads, self.eos_id, left=True),
            "prompt_mask": mask_of(heads, left=True),
            "step_counts": torch.tensor([len(row["step_ids"]) for row in rows]),
            "answer_offset": torch.tensor([row["answer_offset"] for row in rows]),
            **self._written(rows, [prompt[-1] for prompt in prompts]),
        }
        if self.num_latent_steps:
            width = max(map(len, answers))
            batch["answer_ids"], batch["answer_mask"] = (
                pad(answers, self.eos_id)[:, :width],
                mask_of(answers)[:, :width],
            )
            batch["answer_labels"] = pad([[*answer, self.eos_id] for answer in answers], IGNORED)
        for addition in self.additions:
            batch |= addition(rows, self)
        return batch

    def is_written(self, row: dict[str, Any]) -> bool:
        return self.writes_chains and self.encoder.has_written_reply(row["step_ids"])

    def _written(self, rows: list[dict[str, Any]], last_tokens: list[int]) -> dict[str, Tensor]:
        """The teacher's branch. In a model without latents it is the only one, and serves rows without steps too."""
        layout, inputs, labels, plain_labels, step_indices, anchors = self.encoder.layout, [], [], [], [], []
        for row, last in zip(rows, last_tokens, strict=True):
            steps = row["step_ids"] if self.writes_chains else []
            pieces = self.encoder.chain_ids(steps[:-1] if self.drop_last_step else steps)
            written, answer = layout.with_chain(token for piece in pieces for token in piece), row["answer_ids"]
            if steps and not pieces:
                # The dropped step was the only one. That is still a chain, and no ordinary reply.
                written = [*layout.opener, *layout.cue]
            is_written = self.is_written(row)
            has_answer = is_written or not self.num_latent_steps
            inputs.append([last, *written, *answer] if has_answer else [last, *layout.opener])
            labels.append([*written, *answer, self.eos_id] if is_written else [])
            plain_labels.append([] if is_written else [IGNORED] * len(written) + [*answer, self.eos_id])
            step_indices.append([index for index, piece in enumerate(pieces) for _ in piece])
            anchors.append(len(written) + row["answer_offset"] if steps else 0)
        ids = pad(inputs, self.eos_id)

        def aligned(lists: list[list[int]]) -> Tensor:
            return pad([*lists, [IGNORED] * ids.shape[1]], IGNORED)[:-1]

        branch = {
            "teacher_ids": ids,
            "teacher_mask": mask_of(inputs),
            "teacher_labels": aligned(labels),
            "teacher_anchor": torch.tensor(anchors),
            "chain_steps": pad(step_indices, -1)[:, : ids.shape[1] - 1 - len(layout.opener)],
        }
        return branch if self.num_latent_steps else branch | {"answer_labels": aligned(plain_labels)}

    def tokens_per_latent(self, rows: list[dict[str, Any]]) -> list[list[int]]:
        """For each row's latents in turn, the tokens of its step. Neighbours share a latent if there are too few."""
        bags: list[list[int]] = []
        for row in rows:
            steps, first = row["step_ids"], len(bags)
            bags += [[] for _ in range(self.num_latent_steps)]
            for index, step in enumerate(steps):
                bags[first + index * min(self.num_latent_steps, len(steps)) // len(steps)] += step
        return bags
