"""Which chains count as prose, and which of their tokens may merge."""

import random
from types import SimpleNamespace

import pytest

from hf_latent.data.tasks import generate_rows
from hf_latent.training.methods.readable.prose import joins_of_words

from .models import new_model, readable_trainer


def varied_rows(count):
    rng = random.Random(0)
    words = ("".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=9)) for _ in range(count))
    return [{"prompt": word, "steps": [f"{word} 1 + 1 = 2"], "completion": "2"} for word in words]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (varied_rows(60), True),
        (varied_rows(60) * 3, True),
        (varied_rows(10) * 9, False),
        (generate_rows("arithmetic", size=200), False),
        (generate_rows("chain", size=200), False),
    ],
    ids=["varied", "varied and repeated", "too few to tell", "arithmetic", "chain"],
)
def test_numbers_merge_unless_the_chains_seldom_repeat_their_patterns(rows, expected, caplog):
    trainer = readable_trainer(new_model(base={"max_position_embeddings": 1024}), rows=rows)
    may_join = trainer.data_collator([trainer.train_dataset[0]])["chain_may_join"]
    assert may_join.any() and may_join.all() != expected
    assert ("learns to merge only words" in caplog.text) == expected


def test_a_word_joins_only_a_word():
    pieces = [
        "So",
        ",",
        " she",
        " ",
        "1",
        ".",
        "5",
        " -",
        " x2",
        " =",
        " é",
        "\ufffd",
        "漢",
        ".\n",
        "$",
        "a\n1",
        " 17",
        " is",
    ]
    tokenizer = SimpleNamespace(batch_decode=lambda ids: [pieces[token] for (token,) in ids])
    joins = joins_of_words(list(range(len(pieces))), tokenizer)
    assert [piece for piece, joins_next in zip(pieces, joins, strict=True) if joins_next] == [
        "So",
        ",",
        " é",
        "\ufffd",
        "漢",
    ]
