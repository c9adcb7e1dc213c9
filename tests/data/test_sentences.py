import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_latent.data import as_examples
from hf_latent.data.sentences import split_sentences, training_steps
from hf_latent.data.tasks import generate_rows
from hf_latent.data.tasks.refunds import WORDINGS

from ..helpers import latent_model, trainer_for

PARAGRAPH = ["Mr. Li pays $2.50.", "He has 3*4 = 12 pens.", "12 - 2 = 10 remain."]


@pytest.mark.parametrize(
    "sentences",
    [
        PARAGRAPH[:1],
        PARAGRAPH,
        ["Ann sold 4 in May.", "Mrs. Roe ran 5 min.", "Dr. J. Poe sat.", "Prof. Li won."],
        ["It costs $5.", "Two cost $10.", "So we pay $10."],
        ["Then 5! = 120 ways.", "Halve it."],
        ["1. Add them.", "2. Halve it."],
        ["We get $x = 2. y = 3$ here.", "Thus $\\boxed{2}.$ is all."],
        ["So \\[ x = 2. y = 3 \\] holds.", "Done."],
        ["他有三个。", "还剩两个。"],
    ],
)
def test_a_paragraph_splits_into_its_sentences(sentences):
    assert split_sentences(" ".join(sentences)) == sentences


@given(st.text('aA1 .!?$\\()[]"é。\t\n', max_size=40))
def test_splitting_loses_no_text(text):
    assert "".join("".join(split_sentences(text)).split()) == "".join(text.split())


@pytest.mark.parametrize(
    "columns", [{"cot": "{}", "answer": "10"}, {"answer": "{} #### 10"}, {"answer": "<think>{}</think>10"}]
)
def test_a_chain_in_one_paragraph_is_kept_whole_and_trains_as_its_sentences(columns):
    row = {name: value.format(" ".join(PARAGRAPH)) for name, value in columns.items()}
    steps = as_examples([{"question": "q", **row}])[0]["steps"]
    assert (steps, training_steps(steps)) == ([" ".join(PARAGRAPH)], PARAGRAPH)


@pytest.mark.parametrize("steps", [["if n:\n    n -= 1. Then\n    go(n)"], ["if n:", "    go(n)"]])
def test_training_keeps_the_indentation_of_steps(steps):
    assert training_steps(steps) == steps


def test_dropping_the_last_step_keeps_the_other_sentences_of_a_lone_step():
    trainer = trainer_for(
        latent_model(),
        rows=[{"prompt": "4", "steps": [" ".join(PARAGRAPH)], "completion": "10"}],
        latent_training="unrolled",
    )
    chain = trainer.processing_class.decode(trainer.data_collator(list(trainer.train_dataset))["teacher_ids"][0])
    assert [sentence in chain for sentence in PARAGRAPH] == [True, True, False]


def test_refunds_follow_the_policy_and_the_splits_share_no_name_or_wording():
    names, wordings = {}, {}
    for split in ("train", "validation", "test"):
        for row in generate_rows("refunds", split, 400):
            text, answer = row["prompt"][1]["content"], json.loads(row["completion"])
            window = 60 if re.search("(I'm|been) a member|have a membership", text) else 30
            is_denied = "gift card" in text or int(re.search(r"(\d+) days", text)[1]) > window
            kind = "credit" if re.search("I used|tried|been used|and used", text) else "refund"
            assert answer["action"] == ("deny" if is_denied else "escalate" if answer["amount"] > 300 else kind)
            assert all(str(answer[key]) in text for key in ("order", "customer", "amount"))
            (wording,) = (
                one for one in WORDINGS if re.fullmatch(re.sub(r"(\\ )?\\\{\w+\\\}", ".*", re.escape(one)), text)
            )
            assert wordings.setdefault(wording, split) == split
            assert all(names.setdefault(name, split) == split for name in answer["customer"].split())
    assert len(wordings) == len(WORDINGS)


def test_the_swaps_answers_and_steps_are_those_of_playing_the_question_forwards():
    sizes = set()
    for row in generate_rows("swaps", size=500):
        story, options = row["prompt"].split("\nOptions:\n")
        things = [line[4:] for line in options.splitlines()]
        names = re.findall("Alice|Bob|Claire|Dave|Eve|Fred|Gertrude", story)
        *named, asked = names[len(things) :] if story.startswith("Alice, ") else names
        assert sorted(things, key=lambda thing: re.search(rf" {thing}[,.]", story).start()) == things
        holding, swaps = dict(zip(named, "ABCDEFG"[: len(things)], strict=False)), named[len(things) :]
        moves = {letter: [] for letter in holding.values()}
        for first, second in zip(swaps[::2], swaps[1::2], strict=True):
            holding[first], holding[second] = holding[second], holding[first]
            moves[holding[first]].append(f"{first} got it from {second}")
            moves[holding[second]].append(f"{second} got it from {first}")
        assert row["steps"] == [*reversed(moves[holding[asked]]), f"So it is option {holding[asked]}"]
        assert row["completion"] == f"({holding[asked]})"
        sizes.add(len(things))
    assert sizes == {3, 4, 5, 6, 7}
