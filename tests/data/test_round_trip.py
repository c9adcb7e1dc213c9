"""Any rows, written in any container by the usual writer, read back equal."""

import csv
import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import Dataset
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_latent.data import as_examples, chat_inputs, load_examples

AWKWARD = ["007", "1,000", "NA", "None", '"', "'", "\\", "\n", "\t", ";", "[", "]", "<<1=1>>", "####", "||", "\u2028"]
# Without "\r" and the spaces around a cell, which tables are documented to lose.
TEXT = (
    st.lists(st.sampled_from(AWKWARD) | st.text(st.characters(codec="utf-8", exclude_characters="\r")), max_size=4)
    .map(lambda parts: "".join(parts).strip())
    .filter(bool)
)
ROWS = st.lists(
    st.fixed_dictionaries({"prompt": TEXT, "steps": st.lists(TEXT, max_size=3), "completion": TEXT, "note": TEXT}),
    min_size=1,
    max_size=4,
)
SEEDED = settings(max_examples=25, derandomize=True, deadline=None, database=None)


def table(rows, delimiter, write_list):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), delimiter=delimiter)
    writer.writeheader()
    writer.writerows({**row, "steps": write_list(row["steps"])} for row in rows)
    return text.getvalue()


TEXT_WRITERS = {
    "a.jsonl": lambda rows: "\n".join(json.dumps(row, ensure_ascii=False) for row in rows),
    "a.json": lambda rows: json.dumps(rows, indent=1),
    "columns.json": lambda rows: json.dumps({key: [row[key] for row in rows] for key in rows[0]}),
    "a.csv": lambda rows: table(rows, ",", json.dumps),
    "semicolons.csv": lambda rows: table(rows, ";", repr),
    "a.tsv": lambda rows: table(rows, "\t", json.dumps),
}
ARROW_WRITERS = {
    "a.parquet": lambda rows, path: pq.write_table(pa.Table.from_pylist(rows), path),
    "saved": lambda rows, path: Dataset.from_list(rows).save_to_disk(path),
}


@pytest.mark.parametrize("name", TEXT_WRITERS)
@SEEDED
@given(rows=ROWS, encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]), zipped=st.booleans())
def test_text_containers_give_back_their_rows(tmp_path_factory, name, rows, encoding, zipped):
    path = tmp_path_factory.mktemp("rows") / (name + ".gz" * zipped)
    content = TEXT_WRITERS[name](rows).encode(encoding)
    path.write_bytes(gzip.compress(content) if zipped else content)
    assert list(load_examples(path)) == rows


@pytest.mark.parametrize("name", ARROW_WRITERS)
@SEEDED
@given(rows=ROWS)
def test_arrow_containers_give_back_their_rows(tmp_path_factory, name, rows):
    path = tmp_path_factory.mktemp("rows") / name
    ARROW_WRITERS[name](rows, path)
    assert list(load_examples(path)) == rows


CHAIN = st.lists(
    st.sampled_from(["x = 1", "Add.", "$$", "\\[", "\\]", " ", "    ", "\t", "\n", "\n\n", "é"]), max_size=12
)


@settings(SEEDED, max_examples=200)
@given(indent=st.sampled_from(["", "  ", "\t"]), parts=CHAIN)
def test_joining_a_chains_steps_gives_its_text_back(indent, parts):
    text = f"{indent}So{''.join(parts)}."
    replies = {"cot": text, "answer": "1"}, {"answer": f"<think>\n{text}\n</think>1"}, {"answer": f"{text}\n#### 1"}
    for reply in (*replies, {"answer": f"{text}\nAnswer: 1"}):
        assert "\n".join(as_examples([{"question": "q", **reply}])[0]["steps"]) == text


LINE = TEXT.filter(lambda text: not any(mark in text for mark in ("\n", "|", "#", "think>", "\ufeff", "\0")))
EQUATIONS = st.lists(st.from_regex(r"<<[0-9+*/.]{1,5}=[0-9]{1,3}>>", fullmatch=True), max_size=3)


@SEEDED
@given(rows=st.lists(st.fixed_dictionaries({"prompt": LINE, "steps": EQUATIONS, "completion": LINE}), min_size=1))
def test_icot_text_gives_back_its_rows(tmp_path_factory, rows):
    path = tmp_path_factory.mktemp("rows") / "a.txt"
    lines = (f"{row['prompt']}||{' '.join(row['steps'])} #### {row['completion']}\n" for row in rows)
    path.write_text("".join(lines), "utf-8")
    assert list(load_examples(path)) == rows


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXT,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TEXT, inner, max_size=2),
    max_leaves=4,
)


@SEEDED
@given(question=TEXT, arguments=st.dictionaries(TEXT, VALUES, max_size=3))
def test_chats_give_back_their_messages_and_tools(tmp_path_factory, question, arguments):
    history = [
        {"role": "user", "content": question},
        {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]},
        {"role": "tool", "content": question},
    ]
    path = tmp_path_factory.mktemp("rows") / "a.jsonl"
    path.write_text(json.dumps({"messages": [*history, {"role": "assistant", "content": "1"}], "tools": [arguments]}))
    assert chat_inputs(load_examples(path)[1]) == (history, [arguments])
