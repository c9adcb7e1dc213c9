"""The branch "teacher", with the places of its chain's tokens, for the terms that read the states there."""

import torch
from torch import Tensor

from .sequences import Collator, Rows, pad
from .states import LatentStates


def collate_chains(
    rows: Rows, collator: Collator, contexts: list[list[int]], feeds_all: bool, drops_last_step: bool = False
) -> dict[str, Tensor]:
    """Each of `contexts` goes on with its row's written reply. A row that has none gets its answer if `feeds_all`."""
    layout, fed, targets, steps, anchors = collator.encoder.layout, [], [], [], []
    for row, context in zip(rows, contexts, strict=True):
        pieces = collator.encoder.chain_ids(row["step_ids"][:-1] if drops_last_step else row["step_ids"])
        chain, answer = [token for piece in pieces for token in piece], [*row["answer_ids"], collator.eos_id]
        if collator.is_written(row):
            # A chain whose only step was dropped is still no ordinary reply, and keeps its cue.
            written = [*layout.opener, *chain, *layout.cue] if row["step_ids"] else row["written_ids"]
            fed.append(context)
            targets.append(written + answer)
        else:
            fed.append([*context, *(row["written_ids"] if feeds_all else layout.opener)])
            targets.append(answer if feeds_all else [])
        steps.append([index for index, piece in enumerate(pieces) for _ in piece])
        anchors.append(len(context) - 1 + len(written) + row["answer_offset"] if row["step_ids"] else 0)
    return collator.sequences("teacher", fed, targets) | {
        "step_counts": torch.tensor([len(row["step_ids"]) for row in rows]),
        "teacher_anchor": torch.tensor(anchors),
        "chain_starts": torch.tensor([len(context) + len(layout.opener) for context in contexts]),
        "chain_steps": pad(steps, -1),
    }


def at_positions(layers: list[Tensor], positions: Tensor) -> Tensor:
    """Each of `layers` `[B, T, D]` at each row's own position, as `[B, layers, D]`."""
    rows = torch.arange(len(positions), device=positions.device)
    return torch.stack([layer.to(positions.device)[rows, positions] for layer in layers], dim=1)


def read_chains(states: LatentStates) -> None:
    """Fill the fields that come from the branch "teacher"."""
    batch, branch, steps = states.batch, states.branches["teacher"], states.batch["chain_steps"]
    at = batch["chain_starts"][:, None] + torch.arange(steps.shape[1], device=steps.device)
    at = at.clamp(max=branch.final.shape[1] - 1)
    states.chain_states, states.chain_ids = (
        branch.final.take_along_dim(at[..., None], 1),
        batch["teacher_ids"].gather(1, at),
    )
    states.chain_steps, states.chain_mask, states.distill_mask = steps, steps >= 0, batch["step_counts"] > 0
    states.teacher_states = at_positions(branch.hidden_states[1:], batch["teacher_anchor"])
