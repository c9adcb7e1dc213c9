import json
import time
from pathlib import Path

import pytest

from hf_latent import load_examples
from hf_latent.cli import main
from hf_latent.data.tasks import generate_rows
from hf_latent.tracing import EndpointTeacher, LocalTeacher, Sampling, write_traces, writing

from ..helpers import latent_model, serving, trainer_for
from .stand_in import Endpoint

KEY = "sk-not-a-real-key"


def says(answer, *steps):
    return {"content": "\n".join([*steps, f"The answer is: {answer}"])}


def scripted(**replies):
    return lambda question: replies[question].pop(0)


def written(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def test_the_shortest_right_chain_is_kept_or_without_an_answer_that_of_the_majority(tmp_path):
    answer = scripted(
        given=[says(9, "a"), says("7.0", "a long step"), says(7, "b", "c"), {"content": "7"}],
        voted=[says(1, "a"), says(2, "bb"), says(2, "cccc"), says(2, "ddd")],
        tied=[says(1, "a"), says(1, "b"), says(2, "c"), says(2, "d")],
    )
    rows = [{"prompt": "given", "completion": "7", "id": 5}, {"prompt": "voted"}, {"prompt": "tied"}]
    with Endpoint(answer) as endpoint:
        done = write_traces(rows, path := tmp_path / "out.jsonl", EndpointTeacher(endpoint.url, "wise"))
    label = {"written_by": "wise"}
    assert list(load_examples(path)) == [
        {"prompt": "given", "steps": ["b", "c"], "completion": "7", "id": 5, "checked_by": "answer", **label},
        {"prompt": "voted", "steps": ["bb"], "completion": "2", "id": None, "checked_by": "majority", **label},
    ]
    assert (done.rows, done.traced_rows, sum(done.replies.values()), done.replies["wrong"]) == (3, 2, 12, 1)


@pytest.mark.slow
def test_the_command_outlasts_an_endpoints_faults_reads_its_reasoning_and_never_writes_the_key(
    tmp_path, monkeypatch, capsys
):
    answer = scripted(
        busy=[429, 500, 503, None, says(1, "a")],
        cut=[says(1, "a") | {"finish_reason": "length"}],
        thinks=[{"content": "1", "reasoning_content": "First this.\n\nThen that."}],
        long=[400],
        later=[401, says(1, "z")],
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MY_KEY", KEY)
    Path("rows.csv").write_text("question,answer\nbusy,1\ncut,1\nthinks,1\nlong,1\nlater,1\n")
    with Endpoint(answer) as endpoint:
        flags = f"--teacher wise --endpoint {endpoint.url} --api_key_variable MY_KEY --samples 1 --batch_size 2"
        assert [main(["trace", "rows.csv", "out.jsonl", *flags.split()]) for _ in range(2)] == [1, 0]
    out, err = capsys.readouterr()
    assert [row["steps"] for row in written("out.jsonl")] == [["a"], ["First this.\n", "Then that."], ["z"]]
    assert "check the key in MY_KEY" in err and "Traced 3 of 5 rows (60.0%)" in out and "cut off" in out
    assert endpoint.keys == {f"Bearer {KEY}"}
    assert all(KEY not in text for text in (out, err, *(file.read_text() for file in tmp_path.iterdir())))


@pytest.mark.parametrize(("status", "message"), [(400, "refused every request"), (500, "Finished rows are kept")])
def test_an_endpoint_that_never_answers_stops_the_run_and_no_row_counts_as_done(status, message, tmp_path):
    with Endpoint(lambda _: status) as endpoint, pytest.raises(OSError, match=message):
        write_traces([{"prompt": "q"}], tmp_path / "out.jsonl", EndpointTeacher(endpoint.url, "wise", retries=1))
    assert json.loads((tmp_path / "out.jsonl.progress").read_text())["rows"] == 0


def test_a_whole_batch_that_is_turned_down_is_passed_over_only_if_the_endpoint_still_answers(tmp_path):
    with Endpoint(lambda question: 400 if question == "long" else says(1, "a")) as endpoint:
        rows = [{"prompt": "long"}, {"prompt": "short"}]
        done = write_traces(rows, tmp_path / "out.jsonl", EndpointTeacher(endpoint.url, "wise"), batch_size=1)
    assert (done.traced_rows, done.replies["refused by the teacher"]) == (1, 4)


@pytest.mark.parametrize("saves_before_the_kill", range(8))
def test_after_a_kill_no_row_is_lost_or_doubled(saves_before_the_kill, tmp_path, monkeypatch):
    rows, path, saves = [{"prompt": str(n), "completion": "1"} for n in range(5)], tmp_path / "out.jsonl", []
    save = writing.Progress.save

    def dies(progress, record):
        if len(saves) == saves_before_the_kill:
            if path.exists():
                path.write_bytes(path.read_bytes() + b'{"prompt": "hal')
            raise KeyboardInterrupt
        saves.append(save(progress, record))

    with Endpoint(lambda question: says(2 if question == "1" else 1, "a")) as endpoint:
        run = (rows, path, EndpointTeacher(endpoint.url, "wise"), Sampling(samples=1), 2)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(writing.Progress, "save", dies)
            write_traces(*run)
        assert write_traces(*run) == write_traces(*run)
        assert [row["prompt"] for row in written(path)] == ["0", "2", "3", "4"]
        for other in ((rows[::-1], *run[1:]), (*run[:3], Sampling(samples=2))):
            with pytest.raises(ValueError, match="other rows or settings"):
                write_traces(*other)
        finished = path.read_bytes()
        for edited in (finished.replace(b'"a"', b'"ab"'), finished + b"{}\n"):
            path.write_bytes(edited)
            with pytest.raises(ValueError, match="has been edited"):
                write_traces(*run)
        path.with_name("out.jsonl.progress").unlink()
        with pytest.raises(FileExistsError, match="not written by trace"):
            write_traces(*run)


def trace(endpoint, path, prompts, sampling=None, **options):
    rows = [{"prompt": prompt, "completion": "1"} for prompt in prompts]
    teacher = EndpointTeacher(endpoint.url, "wise", **{"retries": 1} | options)
    return write_traces(rows, path, teacher, sampling or Sampling(samples=1), batch_size=1)


@pytest.mark.parametrize("mine", ['{"prompt": "mine"}\n', '{"prompt": "mine"}', "a note"])
@pytest.mark.parametrize("stops_at", ["a", "b"])
def test_what_the_user_added_after_an_unfinished_run_is_never_cut(tmp_path, mine, stops_at):
    path = tmp_path / "out.jsonl"
    with Endpoint(lambda question: 401 if question == stops_at else says(1, "x")) as endpoint:
        with pytest.raises(OSError, match="check the key"):
            trace(endpoint, path, "ab")
        path.write_text(edited := path.read_text() + mine)
        with pytest.raises(ValueError, match="has been edited"):
            trace(endpoint, path, "ab")
    assert path.read_text() == edited


def test_a_batch_that_a_kill_cut_short_is_completed_without_asking_again(tmp_path, monkeypatch):
    path, save = tmp_path / "out.jsonl", writing.Progress.save

    def dies(progress, record):
        save(progress, record)
        if progress.pending:
            path.write_text(progress.pending[:20])
            raise KeyboardInterrupt

    with Endpoint(lambda _: says(1, "x")) as endpoint:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(writing.Progress, "save", dies)
            trace(endpoint, path, "ab")
        trace(endpoint, path, "ab")
    assert [row["prompt"] for row in written(path)] == ["a", "b"] and len(endpoint.requests) == 2


@pytest.mark.parametrize(
    "odd",
    [
        403,
        451,
        {"content": None, "refusal": "no"},
        {"content": 5},
        says(1, "cut \ud83d"),
        {"finish_reason": "content_filter"},
    ],
    ids=ascii,
)
def test_one_moderated_or_odd_reply_is_counted_and_passed_over(tmp_path, odd):
    parts = {"content": [{"type": "text", "text": says(1, "x")["content"]}]}
    with Endpoint(lambda question: odd if question == "b" else parts) as endpoint:
        done = trace(endpoint, tmp_path / "out.jsonl", "abc")
    assert (done.traced_rows, sum(done.replies.values()), done.is_finished) == (2, 3, True)


@pytest.mark.parametrize(
    "broken",
    [
        says(1, "half") | {"finish_reason": "error"},
        (200, {"choices": []}),
        (200, b'{"choi'),
        (200, {"choices": [{}]}),
        502,
    ],
    ids=str,
)
def test_a_reply_that_broke_off_is_asked_for_again_now_and_in_the_next_run(tmp_path, broken):
    path, replies = tmp_path / "out.jsonl", {"a": [broken], "b": [broken] * 2}
    with Endpoint(lambda question: (replies.get(question) or [says(1, "x")]).pop()) as endpoint:
        first, second = trace(endpoint, path, "abc"), trace(endpoint, path, "abc")
    assert (first.unanswered, first.is_finished, second.unanswered, second.replies) == ([1], False, [], {"kept": 3})
    assert [(row["prompt"], row["steps"]) for row in written(path)] == [(prompt, ["x"]) for prompt in "acb"]


def test_a_silent_endpoint_times_out(tmp_path):
    with Endpoint(lambda _: time.sleep(0.3) or says(1, "x")) as endpoint, pytest.raises(OSError, match="timed out"):
        trace(endpoint, tmp_path / "out.jsonl", "a", retries=0, timeout=0.05)


def test_a_reasoning_model_is_asked_in_the_options_that_it_takes(tmp_path, caplog):
    def answer(_):
        wrong = [name for name in ("max_tokens", "temperature") if name in endpoint.requests[-1]]
        return (400, {"error": {"message": f"Unsupported parameter: '{wrong[0]}'"}}) if wrong else says(1, "x")

    with Endpoint(answer) as endpoint:
        assert trace(endpoint, tmp_path / "out.jsonl", "ab").traced_rows == 2
    assert [request.get("max_completion_tokens") for request in endpoint.requests] == [None, 1024, 1024, 1024]
    assert "takes no temperature" in caplog.text


def test_an_endpoint_gets_a_seed_of_its_own_for_each_sample(tmp_path):
    seeds = []
    for run, seed in enumerate((0, 0, 1)):
        with Endpoint(lambda _: says(1, "x")) as endpoint:
            trace(endpoint, tmp_path / f"{run}.jsonl", "ab", Sampling(seed=seed))
        seeds.append({request["seed"] for request in endpoint.requests})
    assert seeds[0] == seeds[1] and len(seeds[0] | seeds[2]) == 16


def test_a_local_teacher_draws_by_its_seed_also_where_continuous_batching_would_be_faster(tmp_path, monkeypatch):
    teacher, drawn = LocalTeacher(latent_model(base={"hidden_size": 512, "num_hidden_layers": 1}), "wide"), []
    monkeypatch.setattr(teacher.model, "init_continuous_batching", None)
    generate = teacher.model.generate

    def recording(**options):
        drawn.append((output := generate(**options)).sequences.tolist())
        return output

    monkeypatch.setattr(teacher.model, "generate", recording)
    for run, seed in enumerate((0, 0, 1)):
        write_traces(
            generate_rows("chain", size=4), tmp_path / f"{run}.jsonl", teacher, Sampling(max_new_tokens=3, seed=seed)
        )
    assert drawn[0] == drawn[1] != drawn[2]


@pytest.mark.slow
def test_a_checkpoint_teaches_the_same_chains_in_this_process_and_through_transformers_serve(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = generate_rows("chain3", size=3)
    trainer = trainer_for(latent_model(num_latent_steps=0), tmp_path / "teacher", rows, max_steps=60)
    trainer.train()
    trainer.save_model()
    Path("rows.csv").write_text("question,answer\n" + "".join(f"{row['prompt']},{row['completion']}\n" for row in rows))
    common = ["--teacher", str(tmp_path / "teacher"), "--samples", "1", "--temperature", "0", "--max_new_tokens", "40"]
    assert main(["trace", "rows.csv", "local.jsonl", *common]) == 0
    with serving(tmp_path / "teacher") as url:
        assert main(["trace", "rows.csv", "served.jsonl", *common, "--endpoint", url, "--instruction", ""]) == 0
    for name in ("local.jsonl", "served.jsonl"):
        traced = load_examples(name).select_columns(["prompt", "steps", "completion"])
        # The test's tokenizer writes a space on each side of a line break.
        assert traced.to_list() == [row | {"steps": " \n ".join(row["steps"]).split("\n")} for row in rows]
    assert written("local.jsonl")[0]["written_by"] == "teacher"
