"""Training rows and a random base model for BIG-bench's multiplication, for `hf-latent compare`.

  python benchmarks/multiplication.py 4x4_test.txt outputs/4x4
  hf-latent compare --config recipes/multiplication.yaml --test_dataset_name 4x4_test.txt

The test set is in the form of Deng et al. (arXiv 2405.14838), `a * b||chain #### product`, with reversed digits.
The training rows are generated in that form, and leave out its questions, in either order of the factors.
"""

import argparse
import itertools
import random
from collections.abc import Iterator
from pathlib import Path

from transformers import set_seed

from hf_latent.data.tiny import tiny_backbone, tokenizer_for

# A row's digits are zeroed at one of these rates. A digit of a sum says nothing about either summand alone, so with
# uniform digits a model is slow to find where to look. Adding a zero is a copy, which shows it.
ZERO_RATES = (0, 0.25, 0.5)
Factors = tuple[int, int]


def spell(number: int, digits: int) -> str:
    return " ".join(reversed(f"{number:0{digits}}"))


def worked_line(a: int, b: int, digits: int) -> str:
    """The chain has each partial product, and each running sum but the first and the last."""
    chain, total = [], 0
    for place in range(digits):
        product, width = a * (b // 10**place % 10) * 10**place, digits + place + 1
        total += product
        chain.append(("+ " if place else "") + spell(product, width))
        if 0 < place < digits - 1:
            chain.append(f"( {spell(total, width)} )")
    return f"{spell(a, digits)} * {spell(b, digits)}||{' '.join(chain)} #### {spell(total, 2 * digits)}"


def read_test(path: Path) -> tuple[set[Factors], int]:
    """The questions' factors, and the number of digits in each."""
    lines, questions = path.read_text().splitlines(), set()
    digits = len(lines[0].partition("*")[0].split())
    for line in lines:
        a, b = (int(factor.replace(" ", "")[::-1]) for factor in line.partition("||")[0].split("*"))
        if line.strip() != worked_line(a, b, digits):
            raise ValueError(f"{path} has a row that is not in the form of the generated ones: {line}")
        questions.add((a, b))
    return questions, digits


def training_lines(rng: random.Random, digits: int, excluded: set[Factors]) -> Iterator[str]:
    def factor(zero_rate: float) -> int:
        uniform = str(rng.randrange(10 ** (digits - 1), 10**digits))
        return int("".join("0" if rng.random() < zero_rate else digit for digit in uniform))

    while True:
        zero_rate = rng.choice(ZERO_RATES)
        a, b = factor(zero_rate), factor(zero_rate)
        if not {(a, b), (b, a)} & excluded:
            yield worked_line(a, b, digits)


def save_base(folder: Path, width: int, layers: int) -> None:
    """A Llama with random weights, and one token for each digit and sign."""
    tokenizer = tokenizer_for([{"prompt": "0 1 2 3 4 5 6 7 8 9 * + ( )", "steps": []}])
    model, _ = tiny_backbone(
        vocab_size=len(tokenizer),
        hidden_size=width,
        intermediate_size=8 * width // 3,
        num_hidden_layers=layers,
        num_attention_heads=width // 16,
        # Short wavelengths, since a row has only about 100 tokens.
        rope_parameters={"rope_type": "default", "rope_theta": 100.0},
    )
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("test", type=Path)
    parser.add_argument("output_dir", type=Path, help="Gets train.txt and base/.")
    parser.add_argument("--rows", type=int, default=128_000)
    parser.add_argument("--layers", type=int, default=3)
    parser.add_argument("--width", type=int, default=96)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    questions, digits = read_test(args.test)
    set_seed(args.seed)
    save_base(args.output_dir / "base", args.width, args.layers)
    lines = itertools.islice(training_lines(random.Random(args.seed), digits, questions), args.rows)
    (args.output_dir / "train.txt").write_text("".join(f"{line}\n" for line in lines))


if __name__ == "__main__":
    main()
