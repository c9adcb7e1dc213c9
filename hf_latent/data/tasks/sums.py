"""Add 2-4 digits, keeping only the last digit of each running sum. Chance is 10%."""

import random
from typing import Any


def draw_sums(rng: random.Random) -> dict[str, Any]:
    digits = [rng.randrange(10) for _ in range(rng.randint(2, 4))]
    totals = [sum(digits[: i + 1]) % 10 for i in range(len(digits))]
    return {
        "prompt": "Sum " + " + ".join(map(str, digits)) + " ?",
        "steps": [f"{totals[i - 1]} + {digits[i]} = {totals[i]}" for i in range(1, len(digits))],
        "completion": str(totals[-1]),
    }
