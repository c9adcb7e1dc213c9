import json
import os
from types import SimpleNamespace

import datasets
import pytest
from datasets import Dataset, DatasetDict, IterableDataset, List, Value

from hf_latent.data import as_examples, load_examples, split_examples, tasks
from hf_latent.data.reading.rows import RowReader


def records(prefix, count):
    return [{"question": f"{prefix}{n}", "answer": str(n)} for n in range(count)]


def jsonl(prefix, count=1):
    return "\n".join(map(json.dumps, records(prefix, count)))


def prompts(rows):
    return [row["prompt"] for row in rows]


@pytest.fixture
def hub(monkeypatch):
    """Stands in for the Hub, and lists the calls made to it."""
    calls = []

    def load_dataset(path, **options):
        calls.append((path, options))
        splits = {name: Dataset.from_list(records(name, 10)) for name in ("train", "test")}
        return {name: rows.to_iterable_dataset() if options["streaming"] else rows for name, rows in splits.items()}

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    monkeypatch.setattr(datasets, "load_dataset_builder", lambda *_, **__: SimpleNamespace(name="parquet"))
    return calls


@pytest.mark.parametrize("split", ["train[:4]", "test[:35%]", "train[-3:]+test[2:5]", "train[50%:-10%]", "train+test"])
def test_slices_choose_the_rows_that_datasets_would(save, hub, split):
    sizes = {"train": 10, "test": 10}
    spans = datasets.ReadInstruction.from_spec(split).to_absolute(sizes)
    expected = [f"{span.splitname}{n}" for span in spans for n in range(span.from_, span.to)]
    for name, size in sizes.items():
        folder = save(f"data/{name}.jsonl", jsonl(name, size)).parent
    assert prompts(load_examples(folder, split)) == expected
    assert prompts(load_examples("some/set", split)) == expected


def test_a_single_file_is_only_train_or_its_own_name(save):
    path = save("sums_test.jsonl", jsonl("q", 3))
    assert [len(load_examples(path, split)) for split in (None, "train[:2]", "test", "sums_test[:1]")] == [3, 2, 3, 1]
    for split in ("validation", "train+test"):
        with pytest.raises(ValueError, match="is one split"):
            load_examples(path, split)


def test_a_folder_gives_a_split_its_shards_in_numeric_order(save, tmp_path):
    for name in ("train-10.jsonl", "train-2.jsonl", "dev.jsonl", "contest.jsonl", "README.txt"):
        save(f"main/{name}", jsonl(name))
    assert prompts(load_examples(tmp_path, config="main")) == ["train-2.jsonl0", "train-10.jsonl0"]
    assert prompts(load_examples(tmp_path / "main", "validation")) == ["dev.jsonl0"]
    with pytest.raises(ValueError, match="no split 'test'"):
        load_examples(tmp_path / "main", "test")


def test_files_named_for_no_split_are_joined_but_never_lose_to_a_test_file(save, tmp_path):
    save("algebra.jsonl", jsonl("a"))
    save("geometry.jsonl", jsonl("g"))
    assert prompts(load_examples(tmp_path)) == ["a0", "g0"]
    save("test.jsonl", jsonl("t"))
    with pytest.raises(ValueError, match="no split 'train'"):
        load_examples(tmp_path)


def test_rival_files_for_one_split_are_not_joined(save):
    save("train.jsonl", jsonl("q"))
    with pytest.raises(ValueError, match="could each be the split 'train'"):
        load_examples(save("train_socratic.jsonl", jsonl("q")).parent)


def test_a_saved_dataset_dict_is_read_without_its_map_caches(tmp_path):
    DatasetDict({name: Dataset.from_list(records(name, 1)) for name in ("train", "test")}).save_to_disk(tmp_path)
    datasets.load_from_disk(tmp_path)["test"].map(lambda row: {"x": 1})
    assert prompts(load_examples(tmp_path, "test")) == ["test0"]


@pytest.mark.parametrize("source", ["train.jsonl", "data/train.CSV", "./data", "a/b/c", "rows.xlsx"])
def test_a_missing_file_never_reaches_the_hub(hub, source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FileNotFoundError, match="does not exist"):
        load_examples(source)
    assert not hub


def test_the_hub_gets_its_options_and_streams_are_typed(hub):
    stream = load_examples("some/set", "test[2:4]+train[:1]", config="main", streaming=True, revision="v1", token="t")
    assert hub == [("some/set", {"name": "main", "streaming": True, "revision": "v1", "token": "t"})]
    assert isinstance(stream, IterableDataset)
    assert stream.features["steps"] == List(Value("string"))
    assert prompts(stream) == ["test2", "test3", "train0"]
    assert as_examples(stream) is stream
    with pytest.raises(ValueError, match="no known length"):
        load_examples("some/set", "train[:10%]", streaming=True)


def test_a_local_file_streams(save):
    stream = load_examples(save("a.jsonl", jsonl("q", 3)), streaming=True)
    assert isinstance(stream, IterableDataset)
    assert prompts(stream) == ["q0", "q1", "q2"]


def test_a_task_draws_only_what_its_slice_needs(monkeypatch):
    expected, generate, sizes = tasks.generate_rows("graph", "train", 7)[2:], tasks.generate_rows, []
    monkeypatch.setattr(tasks, "generate_rows", lambda *args: sizes.append(args[2]) or generate(*args))
    assert list(load_examples("task:graph", "train[2:7]")) == expected
    assert sizes == [7]


def test_a_second_load_and_its_map_come_from_the_cache(save, monkeypatch):
    def measure(row):
        return {"length": len(row["prompt"])}

    path = save("a.jsonl", jsonl("cached", 3))
    first = load_examples(path).map(measure)
    monkeypatch.setattr(RowReader, "read", None)
    assert load_examples(path).map(measure).cache_files == first.cache_files != []


def test_an_edit_that_keeps_size_and_time_gives_new_rows(save):
    path = save("a.jsonl", jsonl("q"))
    before, stat = load_examples(path), path.stat()
    save("a.jsonl", jsonl("r"))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert prompts(before) + prompts(load_examples(path)) == ["q0", "r0"]


@pytest.mark.parametrize("seed", range(5))
def test_held_out_rows_share_no_prompt_or_conversation_with_training(seed):
    rows = [{"prompt": f"q{n % 50}" + " " * (n // 50), "conversation": n // 2, "n": n} for n in range(60)]
    train, held = (part[:] for part in split_examples(Dataset.from_list(rows), 0.2, seed))
    assert len(held["n"]) in (10, 12)
    assert sorted(train["n"] + held["n"]) == list(range(60))
    assert not set(train["conversation"]) & set(held["conversation"])
    assert not set(map(str.strip, train["prompt"])) & set(map(str.strip, held["prompt"]))


def test_the_seed_decides_the_held_out_rows():
    dataset = as_examples(records("q", 50))
    first, again, other = (prompts(split_examples(dataset, 7, seed)[1]) for seed in (0, 0, 1))
    assert first == again != other
    assert len(first) == 7


@pytest.mark.parametrize(("size", "message"), [(0, "size is"), (4, "size is"), (1.0, "size is"), (1, "share one")])
def test_an_impossible_hold_out_is_refused(size, message):
    with pytest.raises(ValueError, match=message):
        split_examples(as_examples(records("q", 1) * 4), size)
