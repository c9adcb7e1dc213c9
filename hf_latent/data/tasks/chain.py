"""Start from a digit and apply 1-5 operations, left to right, modulo 7. Chance is about 14%."""

import operator
import random
from typing import Any

MODULUS = 7
OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}


def draw_chain(rng: random.Random, longest: int = 5) -> dict[str, Any]:
    value = rng.randrange(MODULUS)
    prompt, steps = str(value), []
    for _ in range(rng.randint(1, longest)):
        # No operand is 0: a product with it would erase the steps before it.
        sign, operand = rng.choice("+-*"), rng.randrange(1, MODULUS)
        result = OPERATIONS[sign](value, operand) % MODULUS
        prompt += f" {sign} {operand}"
        steps.append(f"{value} {sign} {operand} = {result}")
        value = result
    return {"prompt": prompt + " ?", "steps": steps, "completion": str(value)}
