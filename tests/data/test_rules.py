"""The rules that hold for every file, whatever its shape."""

import json
import time

import pytest
from datasets import Dataset

from hf_latent.data import as_examples, load_examples, load_prompts

ASK, QUESTION = {"role": "user", "content": "6 * 7?"}, "When does the third ferry leave?"
COLOURS = ["red", "green", "blue"]


@pytest.fixture
def load(save):
    def load(*records, **options):
        return list(load_examples(save("rows.jsonl", "\n".join(map(json.dumps, records))), **options))

    return load


def answers(rows):
    return [row["completion"] for row in rows]


def test_every_load_names_the_unused_columns_and_shows_the_first_row(load, caplog):
    rows = [
        {"tale": "Long ago", "question": "Who?\x1b[2J", "answer": "Ilse"},
        {"question": "q", "answer": "a", "late": 1},
    ]
    load(*rows), load(*rows)
    assert caplog.messages == 2 * [
        "rows.jsonl, line 1: the model won't see ['tale']: no role uses these columns",
        r"rows.jsonl, line 1: the first row is read as prompt 'Who?\x1b[2J', steps [], completion 'Ilse'",
        "rows.jsonl, line 2: the model won't see ['late']: no role uses these columns",
    ]


def test_rows_in_memory_under_our_own_names_are_taken_without_a_word(caplog):
    as_examples([{"prompt": "q", "steps": [], "completion": "a", "id": 1}])
    assert not caplog.messages


@pytest.mark.parametrize(
    ("columns", "prompt"),
    [
        ({"query": f"{QUESTION}\nThe time only."}, f"{QUESTION}\nThe time only."),
        ({"context": f"Ferries run hourly. {QUESTION}"}, f"Ferries run hourly. {QUESTION}"),
        ({"body": QUESTION.upper().replace(" ", "  "), "query": QUESTION}, QUESTION.upper().replace(" ", "  ")),
        ({"context": "Ferries run.", "passage": "Ferries run."}, f"Ferries run.\n{QUESTION}"),
        ({"query": "third ferry"}, f"{QUESTION}\nthird ferry"),
        ({"question": "首都是哪里？", "query": "回答：首都是哪里？"}, "回答：首都是哪里？"),
        ({"question": "哪里？", "options": ["A、北京", "B、上海"]}, "哪里？\nA、北京\nB、上海"),
        ({"query": "third"}, f"{QUESTION}\nthird"),
        ({"question": "Add 1 25", "query": "Add 1 2"}, "Add 1 25\nAdd 1 2"),
        ({"question": "Sky? A. red B. green C. blue", "choices": COLOURS}, "Sky? A. red B. green C. blue"),
        ({"question": "red or green?", "choices": COLOURS[:2]}, "red or green?\n(A) red\n(B) green"),
    ],
)
def test_no_text_is_joined_to_a_prompt_that_holds_it(load, columns, prompt):
    assert load({"question": QUESTION, "answer": "x"} | columns)[0]["prompt"] == prompt


def test_a_system_column_is_not_repeated_in_a_chat_that_opens_with_it(load):
    chat = [{"role": "user", "content": "Be brief. 6 * 7?"}, {"role": "assistant", "content": "42"}]
    assert load({"system": "Be brief.", "messages": chat})[0]["prompt"] == chat[:1]


@pytest.mark.parametrize(
    ("key", "good", "bad"),
    [("kto_tag", "True", "False"), ("loss_weight", 0.5, 0.0), ("finish_reason", "stop", "length")],
)
def test_a_reply_that_is_marked_untrained_or_cut_off_is_no_target(load, save, caplog, key, good, bad):
    marked = [("41", {key: bad}), ("42", {key: good})]
    own = [{"prompt": "6 * 7?", "steps": ["7 * 6"], "completion": text, **mark} for text, mark in marked]
    chats = [{"messages": [ASK, {"role": "assistant", "content": text}], **mark} for text, mark in marked]
    turns = [turn for text, mark in marked for turn in (ASK, {"role": "assistant", "content": text, **mark})]
    for records in (own, chats, [{"messages": turns}]):
        caplog.clear()
        assert answers(load(*records)) == ["42"] and f"{key!r} marks" in caplog.text
    dataset = Dataset.from_list(own)
    assert answers(as_examples(dataset)) == answers(as_examples(dataset.to_iterable_dataset())) == ["42"]
    assert answers(load_prompts(save("p.json", json.dumps(own)))) == [None, "42"]


@pytest.mark.parametrize(
    "mark",
    [
        {"rejected": True},
        {"label": False},
        {"weight": 0},
        {"incomplete_details": {"reason": "max_output_tokens"}},
        {"meta.finish_reason": "length"},
        {"meta": {"choices": [{"finish_reason": "length"}]}},
    ],
)
def test_no_row_is_dropped_on_a_guess(load, save, mark):
    records = [{"question": "q", "answer": "deny", **mark}, {"question": "r", "answer": "pay"}]
    with pytest.raises(ValueError, match="marked_rows"):
        load(*records, on_bad_rows="skip")
    assert answers(load(*records, marked_rows="skip")) == ["pay"]
    kept = load_examples(save("a.json", json.dumps(records)), marked_rows="keep")
    # A trainer reads them once more.
    for rows in (kept, list(kept), kept.to_iterable_dataset()):
        assert answers(as_examples(rows)) == ["deny", "pay"]


@pytest.mark.parametrize("cut", ['{"action": "ref', "<think>In the wind"])
def test_only_the_last_turn_of_a_chat_was_cut_off(load, cut):
    turns = [ASK, {"role": "assistant", "content": "42"}, ASK, {"role": "assistant", "content": cut}]
    assert answers(as_examples(load({"messages": turns, "stop_reason": "max_tokens"}))) == ["42"]


def test_a_label_that_is_the_answer_or_a_class_rejects_nothing(load):
    rows = [{"question": "q", "answer": "No", "label": False}, {"question": "r", "answer": "sad", "label": 0}]
    assert answers(load(*rows)) == ["No", "sad"]
    assert answers(load({"question": "q", "label": False}, completion_column="label")) == ["false"]


@pytest.mark.parametrize(
    ("name", "content", "columns"),
    [
        ("a.jsonl", '{"prompt": "q, r", "reward": {"truth": 7}}', (None, "reward.truth")),
        (
            "a.jsonl",
            '{"input": {"turns": ["x", "q, r"]}, "answer": {"text": ["7"]}}',
            ("input.turns[-1]", "answer.text.0"),
        ),
        ("a.json", '{"data": [{"x": {"q": "q, r", "a": "7"}}]}', ("x.q", "x.a")),
        ("a.csv", 'question,meta\n"q, r","{""gold"": 7}"\n', (None, "meta.gold")),
        ("a.csv", 'question,v1.0\n"q, r",7\n', (None, "v1.0")),
        ("a.tsv", "q, r\t7\n", ("0", "1")),
        ("a.txt", '\nid1,7,"q, r"\n', ("2", "1")),
        ("a.csv", '0,1\n"q, r",7\n', ("0", "1")),
        ("a.csv", 'question,answer\n"q, r",7\n', ("0", "1")),
        ("a.jsonl", '["q, r", 7]\n', ("0", "1")),
        ("a.json", '[["q, r", 7]]', ("0", "1")),
        ("a.jsonl", '{"input": "q, r", "scores": {"6": 0, "7": 1}}', (None, "scores")),
    ],
)
def test_any_field_can_be_named(save, name, content, columns):
    rows = load_examples(save(name, content), prompt_column=columns[0], completion_column=columns[1])
    assert [(row["prompt"], row["completion"]) for row in rows] == [("q, r", "7")]


def test_one_message_can_be_the_reply_and_what_names_no_one_answer_is_refused(load):
    pair = {"messages": [ASK], "chosen": {"from": "gpt", "value": "42"}, "rejected": {"from": "gpt", "value": "41"}}
    assert answers(load(pair, completion_column="chosen")) == ["42"]
    with pytest.raises(ValueError, match="there is no 'text' in"):
        load(pair, completion_column="chosen.text")


@pytest.mark.parametrize(
    ("choices", "given", "options", "expected"),
    [
        (COLOURS, [2, 0, "1"], {}, "CAB"),
        (COLOURS, [3, 1], {"answer_index": "from_1"}, "CA"),
        (COLOURS, [2, 0], {"answer_index": "never"}, "20"),
        (COLOURS, [2, 0], {"prompt_template": "{question} {choices}"}, "CA"),
        (COLOURS, [2, 0], {"prompt_template": "{question} {choices:lines}"}, "20"),
        (COLOURS, ["B", "red"], {}, ["B", "red"]),
        (["2", "0", "7"], [2, 1], {"answer_index": "from_0"}, "CB"),
        (["2", "0", "7"], ["1", "2", "0"], {}, "BCA"),
        (["2", "0", "7"], ["7", "2"], {}, "72"),
        ([2, 0, 7], [7, 2], {}, "72"),
        ({"label": ["1", "2", "3"], "text": COLOURS}, ["2", "3"], {}, "23"),
    ],
)
def test_an_index_of_the_lettered_choices_becomes_its_letter(load, choices, given, options, expected):
    rows = load(*({"question": "q", "choices": choices, "answer": answer} for answer in given), **options)
    assert answers(rows) == list(expected)


@pytest.mark.parametrize("on_bad_rows", ["error", "skip"])
@pytest.mark.parametrize(
    ("choices", "given"), [(COLOURS, (1, 2, 3)), (COLOURS, (1, 2)), (["2", "0", "7"], (2, 0)), ([0, 5, 7], (0, 2))]
)
def test_answers_that_are_not_plainly_indices_from_0_are_refused(load, choices, given, on_bad_rows):
    with pytest.raises(ValueError, match="set answer_index"):
        load(*({"question": "q", "choices": choices, "answer": n} for n in given), on_bad_rows=on_bad_rows)


def test_a_calculation_ends_its_step_where_the_full_stop_is_missing(save):
    row = "q||Mats cost <<3*4=12>>12 With a lamp it is <<12+5=17>>17 US dollars #### 17"
    assert load_examples(save("a.txt", row))[0]["steps"] == ["Mats cost 12", "With a lamp it is 17 US dollars"]


@pytest.mark.parametrize(
    "piece", ["\\boxed{", "\\boxed{x\n", "\\fbox{{", "\\[ x\n", "<answer>", "<<1+", "It is \\(x. "]
)
def test_what_is_never_closed_takes_linear_time(piece):
    start = time.process_time()
    row = as_examples([{"question": "q", "answer": piece * 40_000 + "\\boxed{7}"}])[0]
    assert row["completion"] == "7" and time.process_time() - start < 5
