import gzip

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hf_latent.cli import main
from hf_latent.data import load_examples, load_prompts
from hf_latent.data.reading import json_files
from hf_latent.data.reading.records import MAX_ROW_SIZE

CSV = 'question,answer\n"Café, how much?",007\nAnd tea?,"1,000"\n'
ROWS = [("Café, how much?", "007"), ("And tea?", "1,000")]
FIRST, SECOND = (f'{{"question": "{question}", "answer": "{answer}"}}' for question, answer in ROWS)


def pairs(dataset):
    return [(row["prompt"], row["completion"]) for row in dataset]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        *(("a.csv", CSV.encode(code)) for code in ("utf-8-sig", "utf-16", "utf-32")),
        *(("a.csv", f"\ufeff{CSV}".encode(code)) for code in ("utf-16-be", "utf-32-be")),
        ("a.csv", CSV.replace("\n", "\r\n")),
        ("a.csv", CSV.replace("\n", "\r")),
        ("a.CSV.gz", gzip.compress(CSV.encode("utf-16"), mtime=0)),
        ("a.csv", "sep=;\nMy sums\n;\n Question ;ANSWER;\nCafé, how much?; 007;\n;;\n\nAnd tea?;1,000;\n"),
        ("a.csv", CSV.replace("And", "question,answer\nAnd")),
        ("a.txt", "question\tanswer\nCafé, how much?\t007\nAnd tea?\t1,000".encode("utf-16")),
        ("a.txt", "Café, how much?|| #### 007\r\n\r\nAnd tea?||#### 1,000"),
        ("a.json", f"{FIRST}\n\n{SECOND}"),
        ("a.jsonl", f"[{FIRST},\n{SECOND}]"),
        ("a", f"{FIRST}\n{SECOND}"),
        ("a.json", f'{{"version": 1, "data": [{FIRST}, {SECOND}]}}'),
        ("a.json", '{"question": ["Café, how much?", "And tea?"], "answer": ["007", "1,000"]}'),
        ("a.json", '{"question": {"0": "Café, how much?", "1": "And tea?"}, "answer": {"1": "1,000", "0": "007"}}'),
    ],
)
def test_a_file_as_people_save_it_gives_the_clean_rows(save, name, content):
    assert pairs(load_examples(save(name, content))) == ROWS


def test_a_row_of_known_words_is_not_taken_for_the_header(save):
    with pytest.raises(ValueError, match="prompt_column"):
        load_examples(save("a.csv", "text,answer\nhello,greeting\nquestion,response\ncat,animal\n"))


def test_text_that_looks_like_a_number_or_a_null_stays_as_typed(save):
    answers = ["-3", "NA", "None", "null", "nan", "1e3", "12.0", "TRUE"]
    path = save("a.csv", "question,answer\n" + "".join(f"q,{answer}\n" for answer in answers))
    assert load_examples(path)[:]["completion"] == answers


def test_stored_numbers_read_as_their_plain_digits(save, tmp_path):
    numbers = {"0": "0", "100.0": "100", "7.2e1": "72", "1e-7": "0.0000001", "0.1234567890123456789": None}
    path = save("a.jsonl", "".join(f'{{"question": "q", "answer": {number}}}\n' for number in numbers))
    assert load_examples(path)[:]["completion"] == [text or number for number, text in numbers.items()]
    pq.write_table(pa.table({"question": ["q"], "answer": pa.array([0.1], pa.float32())}), tmp_path / "a.parquet")
    assert pairs(load_examples(tmp_path / "a.parquet")) == [("q", "0.1")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "question,answer\nq,1\nq,1,000\n", "line 3: this row has 3 cells"),
        ("a.csv", "question,answer,note\nq,1,\nq,1,000,\n", "line 3: this row has 4 cells"),
        ("a.csv", 'question,answer\n"a\nb",1\n"q,1\nr,2\n', "line 4: a quoted cell"),
        ("a.csv", "question,answer\nq,\n", "line 2: 'answer' is empty"),
        ("a.csv", "question,answer,answer\nq,1,2\n", "line 1: the header .* repeats"),
        ("a.csv", "question,answer\nq,1\nTotal,1\n", "line 3: .*totals"),
        ("a.csv", "question,answer\n", "no rows"),
        ("a.csv", "", "no rows"),
        ("a.csv", b"question,answer\n\x81\x8d,1\n", "save it as UTF-8"),
        ("a.csv", "question,answer\né,1\n".encode() + "é,2".encode("cp1252"), "not valid UTF-8"),
        ("a.csv", f"\ufeff{CSV}" * 2, "line 4: a byte-order mark"),
        ("a.jsonl", f"\ufeff{FIRST}\n" * 2, "line 2: a byte-order mark"),
        ("a.txt", "\ufeffq||s #### 1\n" * 2, "line 2: a byte-order mark"),
        ("a.csv.gz", gzip.compress(CSV.encode(), mtime=0)[:-9], "cut short"),
        ("a.xlsx", b"PK\x03\x04", "workbook"),
        ("a.parquet", b"PAR1 and no more", "damaged"),
        ("a.jsonl", f"{FIRST}\n{SECOND[:-4]}\n{FIRST}", "line 2: not valid JSON"),
        ("a.jsonl", '{"question": "q", "answer": 1, "answer": 2}', "line 1: a key appears twice"),
        ("a.jsonl", '{"question": "q", "answer": Infinity}', "line 1: .*not a finite number"),
        ("a.json", f"[{FIRST},\n{SECOND}", "line 2: .*cut short"),
        ("a.json", f'{{"train": [{FIRST}], "test": [{SECOND}]}}', "each hold rows"),
        ("a.json", '{"question": ["q", "r"], "answer": ["1"]}', "differ in length"),
        ("a.txt", "q||s #### 1\nq||s\n", "line 2: 'q\\|\\|s' is not"),
        ("a.txt", "a||b||c #### 1\n", "line 1: .*appears twice"),
    ],
)
def test_a_bad_file_is_refused_in_one_line_with_its_place(save, name, content, message):
    with pytest.raises(ValueError, match=f"^{name}.*{message}") as error:
        load_examples(save(name, content))
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("encoding", "question"),
    [
        ("cp1251", "Сколько?"),
        ("cp1252", "Tür „weiß“?"),
        ("shift_jis", "二たす二"),
        ("utf-16-be", "Two?"),
        ("utf-16-le", "Два?"),
    ],
)
@pytest.mark.parametrize(
    ("name", "head", "form"),
    [
        ("a.csv", "question,answer\n", "%s,1\n"),
        ("a.jsonl", "", '{"question": "%s", "answer": 1}\n'),
        ("a.txt", "", "%s|| #### 1\n"),
    ],
)
def test_text_that_is_neither_utf_8_nor_marked_loads_only_under_its_name(save, encoding, question, name, head, form):
    # Far into the file, where a look at its start would not find it.
    path = save(name, (head + form % ("x" * 20_000) + form % question).encode(encoding))
    assert (
        pairs(load_examples(path, encoding=encoding))[1]
        == pairs(load_prompts(path, encoding=encoding))[1]
        == (question, "1")
    )
    with pytest.raises(ValueError, match=f"^{name}.*encoding="):
        load_examples(path)


@pytest.mark.parametrize("saved", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("named", ["utf-8", "cp1251"])
def test_a_byte_order_mark_outranks_the_named_encoding(save, saved, named):
    assert pairs(load_examples(save("a.csv", CSV.encode(saved)), encoding=named)) == ROWS


@pytest.mark.parametrize("encoding", ["russian", "", "hex", 8, "utf-16", "ascii"])
def test_an_encoding_that_is_none_or_does_not_fit_is_refused_by_the_options_name(save, encoding):
    with pytest.raises(ValueError, match="encoding"):
        load_examples(save("a.csv", CSV), encoding=encoding)


def test_the_command_takes_an_encoding(save, capsys):
    command = [
        "data",
        str(save("a.csv", "question,answer\nСколько?,1".encode("cp1251"))),
        "--model_name_or_path",
        "tiny",
    ]
    assert main(command) == 1 and "--encoding" in capsys.readouterr().err
    assert main([*command, "--encoding", "cp1251"]) == 0 and "Сколько?" in capsys.readouterr().out


def test_bars_in_an_icot_question_do_not_split_it(save):
    row = load_examples(save("a.txt", "Is a||b or |x|||<<1+1=2>> #### 2"))[0]
    assert row == {"prompt": "Is a||b or |x|", "steps": ["<<1+1=2>>"], "completion": "2"}


@pytest.mark.parametrize(
    ("name", "form"),
    [("a.jsonl", '{"question": "%s", "answer": 1}'), ("a.csv", "question,answer\n%s,1"), ("a.txt", "%s|| #### 1")],
)
def test_long_rows_load_and_rows_over_the_limit_are_refused(save, name, form):
    assert len(load_examples(save(name, form % ("x" * 200_000)))[0]["prompt"]) == 200_000
    with pytest.raises(ValueError, match="over the limit of 8,000,000"):
        load_examples(save(name, form % ("x" * (2 * MAX_ROW_SIZE + 1))))


@pytest.mark.parametrize("depth", [40, 100_000])
def test_deep_nesting_is_refused(save, depth):
    with pytest.raises(ValueError, match="line 1: the row is nested"):
        load_examples(save("a.jsonl", f'{{"question": "q", "answer": 1, "x": {"[" * depth}{"]" * depth}}}'))


@pytest.mark.parametrize("form", ["[%s]", '{"data": [%s]}'])
def test_json_longer_than_a_rows_limit_is_read_whole(save, monkeypatch, form):
    monkeypatch.setattr(json_files, "MAX_ROW_SIZE", 60)
    assert pairs(load_examples(save("a.json", form % ",\n".join([FIRST, SECOND] * 50)))) == ROWS * 50


def test_what_was_skipped_is_reported_again_from_the_cache(save, caplog):
    path = save("a.csv", "My title\n" + CSV)
    load_examples(path), load_examples(path)
    assert caplog.messages[::2] == ["a.csv, line 1: skipped, as it stands above the header"] * 2


def test_prompts_need_no_answers(save):
    lines = ["Answer, briefly: why?", "[INST] a || b", "question"]
    prompts = load_prompts(save("a.txt", "\n\n".join(lines)))
    assert prompts[:]["prompt"] == lines
    assert "completion" not in prompts.column_names
    assert pairs(load_prompts(save("a.csv", "question,answer\nq,\nr,2"))) == [("q", None), ("r", "2")]
    assert pairs(load_prompts(save("b.txt", "q||s #### 1"))) == [("q", "1")]
