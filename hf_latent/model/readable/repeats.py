"""Reading a prompt once, where a batch holds several samples of it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Repeats(NamedTuple):
    firsts: Tensor  # `[n]`, the first row with each distinct prompt
    sources: Tensor  # `[B]`, each row's index among those


def find_repeats(prompts: Sequence[Sequence[int]], device: torch.device) -> Repeats | None:
    places: dict[tuple[int, ...], int] = {}
    sources = [places.setdefault(tuple(prompt), len(places)) for prompt in prompts]
    if len(places) == len(prompts):
        return None
    firsts = [sources.index(place) for place in places.values()]
    return Repeats(torch.tensor(firsts, device=device), torch.tensor(sources, device=device))
