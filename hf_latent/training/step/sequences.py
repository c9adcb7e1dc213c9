"""Rows as padded sequences: collating them, and running them through the backbone in one pass.

Causal attention already hides padding on the right, so such a pass needs no mask, and can use FlashAttention.
"""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ...data.encoding import Encoder
from ...model.backbone.layer_pass import EarlyExit, LayerPass
from ...model.backbone.padding import Padding
from .states import Branch, LatentStates

IGNORED = -100
Rows = list[dict[str, Any]]
States = TypeVar("States", bound=LatentStates)


@dataclass
class Collator:
    """A batch is what the method and each term make of the encoded rows."""

    encoder: Encoder
    eos_id: int
    num_latent_steps: int
    makers: Sequence[Callable[[Rows, "Collator"], dict[str, Tensor]]]

    def __call__(self, rows: Rows) -> dict[str, Tensor]:
        return {name: tensor for make in self.makers for name, tensor in make(rows, self).items()}

    def is_written(self, row: dict[str, Any]) -> bool:
        """Whether a row is also taught without latents: as its chain and answer, or as an ordinary reply."""
        return bool(row["step_ids"]) or self.encoder.plain_replies

    def sequences(self, name: str, contexts: list[list[int]], targets: list[list[int]]) -> dict[str, Tensor]:
        """Ids, mask and labels `[B, T]`. A label is the token that its position should predict."""
        pairs = list(zip(contexts, targets, strict=True))
        ids = [context + target[:-1] for context, target in pairs]
        labels = [[IGNORED] * (len(context) - 1) + (target or [IGNORED]) for context, target in pairs]
        return {
            f"{name}_ids": pad(ids, self.eos_id),
            f"{name}_mask": mask_of(ids),
            f"{name}_labels": pad(labels, IGNORED),
        }


def pad(rows: list[list[int]], value: int, side: Literal["left", "right"] = "right") -> Tensor:
    """`[rows, T]`, where T is at least 1."""
    return pad_sequence([torch.tensor(row or [value]) for row in rows], True, value, side)


def mask_of(rows: list[list[int]], side: Literal["left", "right"] = "right") -> Tensor:
    return pad([[1] * len(row) for row in rows], 0, side)


def row_seeds(rows: Rows) -> Tensor:
    """`[rows]`, for `scrambled`."""
    return torch.tensor([zlib.crc32(np.array(row["prompt_ids"], dtype="<i8").tobytes()) for row in rows])


def new_pass(
    states: LatentStates, valid: Tensor | None = None, padding: int = 0, exits: EarlyExit | None = None
) -> LayerPass:
    """The options of a training pass over positions `valid` `[B, T]`, of which `padding` are not."""
    checkpoint = states.model.checkpoints_layers and states.model.training and torch.is_grad_enabled()
    left_out = Padding(valid, padding) if valid is not None and states.leaves_out_padding else None
    return LayerPass(record=True, exits=exits, checkpoint=checkpoint, padding=left_out)


def anchor_graph(states: LatentStates, outputs: Tensor) -> None:
    """FSDP gathers a block's weights for backward only when the block's output gets a gradient."""
    states.graph_anchor = 0 * outputs[:, -1].float().sum() if states.model.is_sharded else 0.0


def for_rerun(states: States) -> States:
    """A copy for a `Branch.rerun` to hold. A cycle would keep the activations until Python next collects garbage."""
    return replace(states, branches={})


def run_sequence(states: LatentStates, name: str, embeds: Tensor) -> Branch:
    """Run `embeds` `[B, T, D]`, the batch's whole sequences `name`, and add them as that branch."""
    held = for_rerun(states)

    def run(exits: EarlyExit | None = None) -> tuple[Tensor, LayerPass]:
        layer_pass = new_pass(held, held.batch[f"{name}_mask"], held.padding[name], exits)
        # A copy, since CTRL scales its input in place.
        return held.model.runner.run(embeds.clone(), {"use_cache": False}, layer_pass), layer_pass

    final, layer_pass = run()
    anchor_graph(states, final)
    labels = states.batch[f"{name}_labels"]
    states.branches[name] = Branch(layer_pass.hidden_states, final, labels, lambda exits: run(exits)[1].output)
    return states.branches[name]
