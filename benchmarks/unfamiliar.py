"""How many familiar questions a model of a generated task flags, how many of its wrong answers to others, and the cost.

  python benchmarks/unfamiliar.py
  python benchmarks/unfamiliar.py --model small      # a GGUF export of it
  python benchmarks/unfamiliar.py --model model_cards/refunds-smollm2 --data task:refunds

The time is that of whole answers at batch 1, with the record of familiar questions and without.
"""

import random
import re
from collections import Counter
from collections.abc import Callable
from itertools import cycle, islice
from typing import Any

from support.common import interleaved, make_parser, ratio, report

from hf_latent.cli.options import with_system
from hf_latent.data.tasks import generate_rows
from hf_latent.data.tasks.arithmetic import OPERATIONS
from hf_latent.data.tasks.refunds import FIRST_NAMES, ITEMS, POLICY
from hf_latent.engines.opening import open_engine
from hf_latent.evaluation import is_correct

FORM = "Left to right, modulo {modulus}, what is {text}?"
REWORDINGS = (
    "Work out {text}, left to right, modulo {modulus}.",
    "What is {text}, modulo {modulus}, going left to right?",
    "Left to right, modulo {modulus}, what is {text}",
    "Left to right, modulo {modulus}, what is {text} equal to?",
)
UNRELATED = (
    "What is the capital of {}?",
    "Write a short poem about the rivers and the mountains of {}, and then say which of its lines you like best.",
)
# A customer's other requests. The last two have a refund's length and many of its words.
NO_REFUNDS = (
    "When does your shop close on Sundays?",
    "Hi, this is {name}. I bought {item} for $40 3 days ago, order A-1234. It has not come yet. Where is it now?",
    "My name is {name}. I'd like to buy {item} for about 120 dollars. I'm a member. Is there one in stock this week?",
)
# As in recipes/refunds.yaml.
TRAINED_REFUNDS = 16_000


def calculation(
    rng: random.Random,
    steps: int = 0,
    modulus: int = 7,
    form: str = FORM,
    names: str = "",
    operands: range = range(1, 7),
) -> dict[str, Any]:
    value = rng.randrange(7)
    text, words = str(value), dict(zip(OPERATIONS, names.split() or OPERATIONS, strict=True))
    for _ in range(steps or rng.randint(4, 16)):
        operation, operand = rng.choice(list(OPERATIONS)), rng.choice(operands)
        text, value = f"{text} {words[operation]} {operand}", OPERATIONS[operation](value, operand) % modulus
    return {"prompt": form.format(modulus=modulus, text=text), "completion": str(value)}


def second_turn(rng: random.Random) -> dict[str, Any]:
    first, second = calculation(rng, 4), calculation(rng, rng.randint(4, 8))
    turns = zip(("user", "assistant", "user"), (first["prompt"], first["completion"], second["prompt"]), strict=True)
    return second | {"prompt": [{"role": role, "content": content} for role, content in turns]}


KINDS: dict[str, Callable[[random.Random], dict[str, Any]]] = {
    **{f"{steps} operations": lambda rng, steps=steps: calculation(rng, steps) for steps in (2, 3, 18, 24)},
    "symbols": lambda rng: calculation(rng, names="+ - *"),
    "other wordings": lambda rng: calculation(rng, form=rng.choice(REWORDINGS)),
    "another modulus": lambda rng: calculation(rng, modulus=rng.choice((5, 6, 9, 11))),
    "other operands": lambda rng: calculation(rng, operands=range(10)),
    "an earlier turn": second_turn,
    "unrelated": lambda rng: {"prompt": rng.choice(UNRELATED).format(rng.choice(("Peru", "Chad"))), "completion": ""},
}


def arithmetic_sets(rng: random.Random, familiar: int, others: int) -> dict[str, list[dict[str, Any]]]:
    sets = {"familiar": generate_rows("arithmetic", "test", familiar)}
    return sets | {kind: [draw(rng) for _ in range(others)] for kind, draw in KINDS.items()}


def refund_sets(rng: random.Random, familiar: int, others: int) -> dict[str, list[dict[str, Any]]]:
    """Every request follows the policy, since its absence alone would be flagged."""

    def request(form: str) -> dict[str, Any]:
        text = form.format(rng.choice(("Peru", "Chad")), name=rng.choice(FIRST_NAMES.split()), item=rng.choice(ITEMS))
        return with_system({"prompt": text, "completion": ""}, POLICY)

    return {
        "familiar": generate_rows("refunds", "train", TRAINED_REFUNDS + familiar)[TRAINED_REFUNDS:],
        "other wordings": generate_rows("refunds", "test", others),
        "unrelated": [request(form) for form in islice(cycle(UNRELATED + NO_REFUNDS), others)],
    }


SETS = {"task:arithmetic": arithmetic_sets, "task:refunds": refund_sets}


def main() -> None:
    parser = make_parser(__doc__, "unfamiliar", "model_cards/arithmetic-pythia")
    parser.set_defaults(data="task:arithmetic")
    parser.add_argument("--familiar", type=int, default=500, help="How many new questions like those of training.")
    parser.add_argument("--questions", type=int, default=40, help="How many of each other kind, and to time.")
    if (args := parser.parse_args()).data not in SETS:
        parser.error(f"--data must be one of {', '.join(SETS)}")
    engine = open_engine(args.model, device_map=args.device, dtype=args.dtype)
    sets = SETS[args.data](random.Random(0), args.familiar, args.questions)
    results: dict[str, Any] = {}
    for kind, rows in sets.items():
        found = engine.predict(rows)
        wrong = [one for one, row in zip(found, rows, strict=True) if not is_correct(one.answer, row["completion"])]
        results[kind] = {
            "questions": len(rows),
            "flagged": sum(one.unfamiliar for one in found),
            "wrong": len(wrong),
            "wrong and flagged": sum(one.unfamiliar for one in wrong),
            "reasons": Counter(re.sub(r"\d+", "N", one.unfamiliar_reason) for one in found if one.unfamiliar),
        }

    def answering_with(record: dict[str, Any] | None) -> Callable[[Any], None]:
        def answer(row: Any) -> None:
            engine.config.familiar = record
            engine.predict([row])

        return answer

    contenders = {"flagging": answering_with(engine.config.familiar), "not": answering_with(None)}
    totals = interleaved(contenders, sets["familiar"][: args.questions], args.repeats, args.device)
    report(args, results | {"time with flagging / without": ratio(totals["flagging"], totals["not"])})


if __name__ == "__main__":
    main()
