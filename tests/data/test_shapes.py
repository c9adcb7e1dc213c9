import pytest
from datasets import ClassLabel, Dataset, Features, IterableDataset, List, Value

from hf_latent.data import as_examples, load_examples

WORKED = "Ann has 3*4 = <<3*4=12>>12 pens.\nShe keeps 12-2 = <<12-2=10>>10.\n#### 10"
PROSE = ["Ann has 3*4 = 12 pens.", "She keeps 12-2 = 10."]
EQUATIONS = ["<<3*4=12>>", "<<12-2=10>>"]


@pytest.mark.parametrize(
    ("columns", "shape", "steps"),
    [
        ({"answer": WORKED}, "GSM8K", PROSE),
        ({"answer": "How many? ** 5*2=<<5*2=10>>10\n#### 10"}, "GSM8K Socratic", ["How many? ** 5*2=10"]),
        ({"cot": " ".join(EQUATIONS), "answer": "10"}, "GSM8k-Aug", EQUATIONS),
        ({"steps": EQUATIONS, "answer": "#### 10"}, "GSM8k-Aug", EQUATIONS),
        ({"steps": PROSE, "answer": 10}, "Question, steps and answer (Coconut)", PROSE),
        ({"solution": "a\nb\n\nc", "answer": 10.0}, "Question, steps and answer (Coconut)", ["a\nb\n", "c"]),
        ({"response": "<think>a\nb</think>\n10"}, "Prompt and completion with <think> tags", ["a", "b"]),
        ({"final_ans": " 10"}, "Prompt and completion", []),
    ],
)
def test_each_shape_is_recognised_and_named(columns, shape, steps):
    dataset = as_examples([{"Question": "Pens?", **columns}])
    assert list(dataset) == [{"prompt": "Pens?", "steps": steps, "completion": "10"}]
    assert dataset.info.description == shape
    assert dataset.features["steps"] == List(Value("string"))


def test_equations_option_keeps_only_equations_and_reports_rows_without(save, caplog):
    path = save("a.csv", f'question,answer\nPens?,"{WORKED}"\nCats?,"Plainly.\n#### 2"\n')
    assert load_examples(path, steps="equations")[:]["steps"] == [EQUATIONS, []]
    assert "a.csv, line 5: no step has a <<...>> equation" in caplog.text


def test_equations_option_refuses_to_erase_every_step(save):
    with pytest.raises(ValueError, match="leaves nothing"):
        load_examples(save("a.txt", "q||words #### 1"), steps="equations")


def test_a_separator_replaces_splitting_on_lines(save):
    path = save("a.csv", 'question,cot,answer\nq,"a\nb => c",1\n')
    assert load_examples(path, step_separator="=>")[0]["steps"] == ["a\nb", "c"]


def test_shifts_and_our_own_columns_are_not_taken_for_annotations():
    assert as_examples([{"question": "q", "cot": "a << 2 == b >> 1", "answer": "1"}])[0]["steps"] == [
        "a << 2 == b >> 1"
    ]
    own = {"prompt": " q\n", "steps": ["so <<1+1=2>>2"], "completion": "<think>x #### 2"}
    assert as_examples([own])[0] == own


@pytest.mark.parametrize("cell", ['["a, b", "it\'s"]', "['a, b', \"it's\"]", "['a, b'\n \"it's\"]"])
def test_lists_printed_by_json_python_and_numpy_are_lists(cell):
    assert as_examples([{"question": "q", "steps": cell, "answer": "1"}])[0]["steps"] == ["a, b", "it's"]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"question": "q", "prompt": "p", "answer": "1"}], "'question' and 'prompt' could each be the prompt"),
        ([{"question": "q", "answer": "1", "output": "2"}], "choose with completion_column"),
        ([{"text": "q", "answer": "1"}], "name it with prompt_column"),
        ([{"question": "q"}], "give completion_column"),
        ([{"question": "q", "answer": WORKED}, {"question": "q", "answer": "a\nb"}], "row 2: row 1 ends its answer"),
        ([{"question": "q", "answer": "1", "target": 7}, {"question": "q", "target": 7}], "row 2: 'target' would be"),
        ([{"question": "q", "answer": float("nan")}], "'answer' is empty"),
        ([{"question": "q", "answer": ["1", "2"]}], "not text or a number"),
        ([{"question": "q", "answer": "a\n####"}], "no answer after"),
        ([{"question": "q", "steps": "['a' ... 'z']", "answer": "1"}], "printed with '...'"),
        ([{"question": "q\ud83d", "answer": "1"}], "half of a character"),
        ([], "no rows"),
        ({"train": []}, "pass one split"),
        ("train.jsonl", "load_examples"),
    ],
)
def test_what_cannot_be_read_right_is_refused(rows, message):
    with pytest.raises(ValueError, match=message):
        as_examples(rows)


def test_svamp_loads_by_name(save):
    path = save("a.jsonl", '{"Body": "A has 2.", "Question": "So?", "Answer": 2.0, "question_concat": "A has 2. So?"}')
    assert load_examples(path, prompt_column="question_concat", completion_column="Answer")[0] == {
        "prompt": "A has 2. So?",
        "steps": [],
        "completion": "2",
        "Body": "A has 2.",
        "Question": "So?",
    }


@pytest.mark.parametrize(
    ("row", "names", "steps", "answer"),
    [
        ('{"instruction": "q", "input": "", "response": -98.0}', ("instruction", "response"), [], "-98"),
        ('{"question": "q", "final_ans": "39"}', ("question", "final_ans"), [], "39"),
        ('{"question": "q", "cot": "Fish swim.", "answer": "B"}', ("question", "answer"), ["Fish swim."], "B"),
    ],
)
def test_gsm_hard_multiarith_and_commonsenseqa_shapes_load_by_name(save, row, names, steps, answer):
    example = load_examples(save("a.jsonl", row), prompt_column=names[0], completion_column=names[1])[0]
    assert (example["prompt"], example["steps"], example["completion"]) == ("q", steps, answer)


@pytest.mark.parametrize("column", ["context", "input", "choices"])
def test_a_context_that_a_named_prompt_leaves_out_is_reported(column, save, caplog):
    load_examples(save("a.csv", f"instruction,{column},answer\nq,c,10"), prompt_column="instruction")
    assert f"won't see ['{column}']" in caplog.text


def test_an_unchosen_prompt_column_is_kept_under_another_name(save):
    row = load_examples(save("a.csv", "prompt,question,answer\np,q,1"), prompt_column="question")[0]
    assert (row["prompt"], row["source_prompt"]) == ("q", "p")


def test_columns_and_types_that_first_appear_late_are_kept():
    rows = [{"question": "q", "answer": "1", "id": n, "score": n} for n in range(1500)]
    dataset = as_examples([*rows, {"question": "q", "steps": ["s"], "answer": "1", "id": "x", "score": 0.5, "new": 1}])
    assert len(dataset) == 1501
    assert dataset[3] == {"prompt": "q", "steps": [], "completion": "1", "id": "3", "score": 3.0, "new": None}
    assert dataset[-1] == {"prompt": "q", "steps": ["s"], "completion": "1", "id": "x", "score": 0.5, "new": 1}


def test_a_finished_dataset_is_returned_as_is_unless_it_has_holes():
    good = Dataset.from_dict({"prompt": ["a", "b"], "steps": [["s"], []], "completion": ["1", "2"]})
    assert as_examples(good) is good
    with pytest.raises(ValueError, match="row 2: 'completion' is empty"):
        as_examples(Dataset.from_dict({**good[:], "completion": ["1", ""]}))


@pytest.mark.parametrize("stream", [False, True])
def test_class_labels_become_their_names(stream):
    features = Features({"question": Value("string"), "answer": ClassLabel(names=["no", "yes"])})
    dataset = Dataset.from_dict({"question": ["q"], "answer": [1]}, features)
    rows = as_examples(dataset.to_iterable_dataset() if stream else dataset)
    assert list(rows) == [{"prompt": "q", "steps": [], "completion": "yes"}]


def test_an_endless_untyped_stream_stays_lazy_and_its_values_unchanged():
    def endless():
        while True:
            yield {"question": "Pens?", "answer": WORKED, "id": "12"}

    stream = as_examples(IterableDataset.from_generator(endless))
    assert next(iter(stream)) == {"prompt": "Pens?", "steps": PROSE, "completion": "10", "id": "12"}
