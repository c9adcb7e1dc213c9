"""Five letters, of which 3-8 pairs trade places: what is their order in the end? Chance is 1 in 120.

Each step writes the whole order. So all steps have the same tokens, and only their order says anything.
"""

import random
from typing import Any

LETTERS = "abcde"
FEWEST_SWAPS, MOST_SWAPS = 3, 8


def draw_shuffle(rng: random.Random) -> dict[str, Any]:
    order = rng.sample(LETTERS, len(LETTERS))
    parts, steps = [" ".join(order)], []
    for _ in range(rng.randint(FEWEST_SWAPS, MOST_SWAPS)):
        first, second = rng.sample(LETTERS, 2)
        order = [{first: second, second: first}.get(letter, letter) for letter in order]
        parts.append(f"{first} {second}")
        steps.append(" ".join(order))
    return {"prompt": " , ".join(parts) + " ?", "steps": steps, "completion": steps[-1]}
