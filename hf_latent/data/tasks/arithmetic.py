"""A long calculation in English: 4-16 operations, left to right, modulo 7. Chance is about 14%.

The steps do not commute, so no shortcut gives the answer. Each is written in one of four wordings, which put the
result in different places, and a chain has about 100 tokens.
"""

import operator
import random
from typing import Any

from .chain import MODULUS

FEWEST_STEPS, MOST_STEPS = 4, 16
OPERATIONS = {"plus": operator.add, "minus": operator.sub, "times": operator.mul}
OPENING = f"Left to right, modulo {MODULUS}, what is"
WORDINGS = (
    "Next, {value} {operation} {operand} comes to {result}.",
    "We have {value}, and {operation} {operand} makes it {result}.",
    "Taking {value} {operation} {operand}, we get {result} as the total.",
    "Then {operation} {operand} turns {value} into {result}.",
)
TERSE = "{operation} {operand} {result}"


def draw_arithmetic(rng: random.Random, fewest: int = FEWEST_STEPS, is_terse: bool = False) -> dict[str, Any]:
    value = rng.randrange(MODULUS)
    prompt, steps = f"{OPENING} {value}", []
    for _ in range(rng.randint(fewest, MOST_STEPS)):
        # No operand is 0: a product with it would erase the steps before it.
        operation, operand = rng.choice(list(OPERATIONS)), rng.randrange(1, MODULUS)
        result = OPERATIONS[operation](value, operand) % MODULUS
        prompt += f" {operation} {operand}"
        wording, parts = rng.choice(WORDINGS), {"operation": operation, "operand": operand, "result": result}
        steps.append((TERSE if is_terse else wording).format(value=value, **parts))
        value = result
    return {"prompt": prompt + "?", "steps": steps, "completion": str(value)}
