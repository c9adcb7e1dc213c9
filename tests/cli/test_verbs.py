import csv
import html
import json
import shutil
import sys
from collections import Counter

import pytest
import torch
from transformers import AutoModel

from hf_latent import LatentForCausalLM
from hf_latent.cli import main
from hf_latent.cli.train import build_trainer, parse
from hf_latent.data.tasks import generate_rows

from ..helpers import backbone, decoded_labels, fine_tuned, tokenizer


def run(capsys, *argv):
    assert main(list(map(str, argv))) == 0, capsys.readouterr().err
    return capsys.readouterr().out


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A CSV of four rows, and a model that has learnt them."""
    folder = tmp_path_factory.mktemp("verbs")
    with (folder / "rows.csv").open("w", newline="") as file:
        rows = [(row["prompt"], "\n".join(row["steps"]), row["completion"]) for row in generate_rows("chain", size=4)]
        csv.writer(file).writerows([("Question", "Steps", "Answer"), *rows])
    (folder / "recipe.yaml").write_text(
        "model_name_or_path: tiny\nlearning_rate: 3e-3\nmax_steps: 1\nnum_latent_steps: 2\nsave_strategy: no\n"
        "latent_training: unrolled\n"
    )
    flags = ["--dataset_name", folder / "rows.csv", "--output_dir", folder / "out", "--max_steps", 80, "--use_cpu"]
    assert main(["train", "--config", str(folder / "recipe.yaml"), *map(str, flags)]) == 0
    return folder


def test_generate_answers_in_either_way(folder, capsys):
    row = generate_rows("chain", size=1)[0]
    assert run(capsys, "generate", folder / "out", row["prompt"]).strip() == row["completion"]
    assert (
        run(capsys, "generate", folder / "out", "--reasoning", "explicit", row["prompt"])
        .strip()
        .endswith(f"is: {row['completion']}")
    )


def test_eval_scores_several_sets_and_writes_its_predictions(folder, tmp_path, capsys):
    sets = [
        {"name": "seen", "dataset_name": str(folder / "rows.csv")},
        {"dataset_name": "task:graph", "split": "test[:3]"},
    ]
    (tmp_path / "sets.yaml").write_text(json.dumps({"sets": sets, "controls": True}))
    table = run(capsys, "eval", folder / "out", "--config", tmp_path / "sets.yaml", "--output_dir", tmp_path)
    results = json.loads((tmp_path / "results.json").read_text())["sets"]
    assert [results[name][mode]["accuracy"] for name in results for mode in ("latent", "explicit")] == [1, 1, 0, 0]
    assert (results["seen"]["latent"]["latents"], results["seen"]["latent"]["written_tokens"]) == (2, 2)
    assert len((tmp_path / "predictions.jsonl").read_text().splitlines()) == 7 * 7 and "51.0%–100.0%" in table


def test_eval_takes_the_likeliest_choice_and_refuses_choices_that_lack_the_answer(folder, tmp_path, capsys):
    rows = [row | {"options": ["x", row["completion"], "y"]} for row in generate_rows("chain", size=4)]
    (source := tmp_path / "rows.json").write_text(json.dumps(rows))
    for flags in (["--choices_column", "options"], ["--choices", *"0123456", "--controls"]):
        run(capsys, "eval", folder / "out", source, "--output_dir", tmp_path, *flags)
        assert json.loads((tmp_path / "results.json").read_text())["sets"][str(source)]["latent"]["accuracy"] == 1
    assert main(["eval", str(folder / "out"), str(source), "--output_dir", str(tmp_path), "--choices", "A", "B"]) == 1


def test_eval_scores_each_number_of_steps_apart(folder, tmp_path, capsys):
    seen = generate_rows("chain", size=4)
    rows = [row | {"steps": ["a", "b"]} for row in seen[:3]] + [seen[3] | {"steps": ["a"], "completion": "wrong"}]
    (source := tmp_path / "rows.json").write_text(json.dumps(rows))
    table = run(capsys, "eval", folder / "out", source, "--by_steps", "--output_dir", tmp_path)
    result = json.loads((tmp_path / "results.json").read_text())["sets"][str(source)]["latent"]
    parts = {steps: (part["rows"], part["accuracy"]) for steps, part in result["by_steps"].items()}
    assert f"would score {max(Counter(row['completion'] for row in rows).values()) / 4:.1%}" in table
    assert (result["accuracy"], parts) == (0.75, {"1": (1, 0), "2": (3, 1)}) and "2 steps" in table


def test_eval_counts_cut_off_answers_and_takes_a_scorer(folder, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_scorer.py").write_text("def half(answer, reference):\n    return 0.5\n")
    run(capsys, "eval", folder / "out", folder / "rows.csv", "--max_new_tokens", 2, "--scorer", "my_scorer:half")
    (results,) = json.loads((tmp_path / "outputs/eval/out/results.json").read_text())["sets"].values()
    scores = {mode: (result["cut_off"], result["accuracy"]) for mode, result in results.items()}
    assert scores == {"latent": (0, 0.5), "explicit": (4, 0.5), "auto": (0, 0.5)}


def test_calibrate_stores_its_choice_and_leaves_the_weights(folder, tmp_path, capsys):
    copy = shutil.copytree(folder / "out", tmp_path / "out")
    (tmp_path / "prompts.txt").write_text(
        "".join(f"{row['prompt']}\n" for row in generate_rows("chain", "validation", 12))
    )
    options = ["--tolerance", 0.5, "--max_new_tokens", 2, "--skip_min_probability", 0.6]
    assert "chosen" in run(capsys, "calibrate", copy, tmp_path / "prompts.txt", *options)
    config = AutoModel.from_pretrained(copy).config
    assert config.skip_min_probability == 0.6
    assert (config.calibration["rows"], config.calibration["halt_threshold"]) == (12, config.halt_threshold)
    assert (copy / "model.safetensors").read_bytes() == (folder / "out/model.safetensors").read_bytes()
    assert "## Calibration" in (copy / "README.md").read_text()


def test_inspect_and_data_print_escapes_and_markup_as_text(folder, tmp_path, capsys):
    hostile = "\x1b[2J[red]4[/red]"
    shown = run(capsys, "inspect", folder / "out", hostile, "--output", tmp_path / "page.html")
    assert "z1:" in shown and "[red]4[/red]" in (tmp_path / "page.html").read_text()
    rows = [{"question": hostile, "answer": f"a\nb\nc\n#### {answer}"} for answer in (1, 2)] + [
        {"question": "x", "answer": "a\n#### 1"}
    ]
    (path := tmp_path / "[red]rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    summary = run(capsys, "data", path, "--test", path, "--model_name_or_path", folder / "out")
    found = {cells[1].strip(): cells[2].strip() for line in summary.splitlines() if len(cells := line.split("│")) == 4}
    assert [
        found[name] for name in ("rows", "repeated prompts", "test prompts also here", "suggested num_latent_steps")
    ] == ["3", "1", "3", "3"]
    assert all("\x1b" not in text and r"\x1b[2J[red]4[/red]" in text for text in (shown, summary))


def test_data_suggests_no_count_for_readable_latents_since_one_would_select_teacher_forcing(capsys):
    readable, forced = (
        run(capsys, "data", "task:chain", "--split", "train[:20]", *flags)
        for flags in ([], ["--latent_training", "teacher_forced"])
    )
    assert "will use at most" in readable and "suggested" not in readable
    assert "will use 5 latents" in forced and "suggested" in forced


def test_generate_and_inspect_take_a_system_message_and_generate_a_batch_size(folder, tmp_path, capsys, monkeypatch):
    seen, generate = [], LatentForCausalLM.generate

    def spy(model, input_ids, **options):
        seen.append([text.split() for text in model.tokenizer.batch_decode(input_ids, skip_special_tokens=True)])
        return generate(model, input_ids, **options)

    monkeypatch.setattr(LatentForCausalLM, "generate", spy)
    answers = run(
        capsys, "generate", folder / "out", 1, 2, 3, "--system", "6", "--batch_size", 2, "--max_new_tokens", 1
    )
    assert seen == [[["6", "1"], ["6", "2"]], [["6", "3"]]] and answers.count("\n") == 3
    run(capsys, "inspect", folder / "out", 4, "--system", "6", "--output", tmp_path / "page.html")
    assert seen[2] == [["6", "4"]]


def test_eval_gives_a_plain_model_the_cue_and_scores_its_first_line(tmp_path, capsys):
    plain, ids = backbone().train(), tokenizer()("4").input_ids
    ids = torch.tensor([ids + tokenizer()("\nThe answer is: 2\n3 + 3", add_special_tokens=False).input_ids])
    optimizer = torch.optim.Adam(plain.parameters(), 1e-2)
    for _ in range(30):
        plain(ids, labels=ids).loss.backward()
        optimizer.step(), optimizer.zero_grad()
    plain.save_pretrained(tmp_path / "plain"), tokenizer().save_pretrained(tmp_path / "plain")
    (rows := tmp_path / "rows.csv").write_text("question,answer\n4,2\n4,3\n")
    run(capsys, "eval", tmp_path / "plain", rows, "--output_dir", tmp_path, "--max_new_tokens", 12)
    results = json.loads((tmp_path / "results.json").read_text())["sets"][str(rows)]
    assert {mode: result["accuracy"] for mode, result in results.items()} == {"direct": 0.5, "explicit": 0.5}
    assert main(["eval", str(tmp_path / "plain"), str(rows), "--controls"]) == 1


@pytest.mark.parametrize("way", ["teacher_forced", "unrolled"])
def test_data_shows_the_chain_and_the_latents_that_training_will_use(way, tmp_path, capsys):
    (rows := tmp_path / "rows.csv").write_text("question,steps,answer\n4,One is first. Two is next. Three is last.,2\n")
    flags = ["--model_name_or_path", "tiny", "--latent_training", way]
    shown = run(capsys, "data", rows, *flags)
    taught = decoded_labels(trainer := build_trainer([*flags, "--dataset_name", str(rows), "--use_cpu"]), "teacher")
    assert repr(taught.replace("</s>", "[end]")) in shown and ("Three" in taught) == (way == "teacher_forced")
    assert trainer.model.config.num_latent_steps == 3 and "will use 3 latents" in shown
    assert ("share latents" in run(capsys, "data", rows, *flags, "--num_latent_steps", 2)) == (way == "teacher_forced")


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("train --model x", "did you mean --model_name_or_path?"),
        ("fly", "no verb 'fly'"),
        ("train", "needs --model_name_or_path"),
        ("train --max_step 3", "did you mean --max_steps?"),
        ("train --model_name_or_path tiny --dataset_name {0}/rows.csv --lora_r 8", "add --use_peft"),
        ("train --model_name_or_path tiny --dataset_name missing.csv", "missing.csv does not exist"),
        ("train --model_name_or_path tiny --dataset_name {0}/rows.csv --output_dir {0}/out", "already holds a run"),
        ("inspect {0}/out --dataset_name a.csv --dataset_name b.csv", "takes one source"),
        ("eval ./nowhere {0}/rows.csv", "no folder ./nowhere"),
        ("eval nowhere {0}/rows.csv", "no folder nowhere"),
        ("export nowhere {0}/whole", "no folder nowhere"),
        ("eval {0} {0}/rows.csv", "not an hf_latent checkpoint"),
        ("eval {0}/out {0}/rows.csv --output_dir {0}/out", "holds a checkpoint"),
        ("eval {0}/out {0}/rows.csv --scorer nope", "module:function"),
        ("calibrate {0}/out {0}/rows.csv", "at least 80 rows"),
        ("calibrate {0}/out {0}/rows.csv --tolerance 5", "between 0 and 1"),
        ("generate {0}/out 4 --skip_min_probability 5", "skip_min_probability is 5"),
    ],
)
def test_an_error_is_one_line_with_a_non_zero_exit(folder, argv, message, capsys):
    assert main(argv.format(folder).split()) == 1
    printed = capsys.readouterr().err
    assert (
        message in printed.splitlines()[-1]
        and printed.splitlines()[-1].startswith("hf-latent: error: ")
        and "Traceback" not in printed
    )


def test_held_out_rows_from_a_folder_are_never_its_training_rows(tmp_path):
    for split in ("train", "validation"):
        (tmp_path / f"{split}.jsonl").write_text(json.dumps({"question": split, "answer": "1"}))
    data, reading = parse(["--dataset_name", str(tmp_path / "train.jsonl"), "--eval_dataset_name", str(tmp_path)])[1:3]
    assert [rows["prompt"][:] for rows in data.load(reading, 0)] == [["train"], ["validation"]]
    assert (data.describe()["name"], data.describe()["held_out"]) == ("train.jsonl", tmp_path.name)


def test_steps_under_an_unknown_name_are_pointed_out(tmp_path, capsys, caplog):
    (rows := tmp_path / "rows.csv").write_text("question,working,answer\n1 + 1 ?,so,2\n")
    assert "['working'] holds them" in run(capsys, "data", rows, "--model_name_or_path", "tiny")
    flags = ["--dataset_name", rows, "--output_dir", tmp_path / "out", "--max_steps", 1, "--use_cpu"]
    run(capsys, "train", "--model_name_or_path", "tiny", *flags)
    assert "['working'] holds them" in caplog.text


def test_eval_names_each_kind_of_model_and_pairs_several(folder, tmp_path, capsys):
    baselines = {"chain": [], "answer": ["--teacher_weight", 0]}
    for name, flags in baselines.items():
        flags = [
            *flags,
            "--dataset_name",
            folder / "rows.csv",
            "--output_dir",
            tmp_path / name,
            "--num_latent_steps",
            0,
        ]
        run(capsys, "train", "--config", folder / "recipe.yaml", "--use_cpu", *flags)
    models = [folder / "out", tmp_path / "chain"]
    flags = ["--checkpoints", tmp_path / "answer", "--output_dir", tmp_path / "eval", "--controls"]
    shown = run(capsys, "eval", *models, folder / "rows.csv", *flags)
    results = json.loads((tmp_path / "eval/results.json").read_text())
    modes = {model["kind"]: list(model["sets"][str(folder / "rows.csv")]) for model in results["models"]}
    assert (modes["chain"], modes["answer_only"]) == (["explicit"], ["answer_only"]) and "noise" in modes["latent"]
    assert [entry["mean"] for entry in results["differences"]] == [-1, -1]
    cells = [[cell.strip() for cell in line.split("│")] for line in shown.splitlines() if "│" in line]
    named = {(row[2], row[4]) for row in cells}
    assert {("latent", "own chain"), ("chain-only", "explicit"), ("answer-only", "answer_only")} <= named
    assert ("latent", "explicit") not in named and "no chain-only baseline" in shown


def test_eval_reads_the_answer_that_a_fine_tune_marks_in_its_own_way(tmp_path, capsys):
    plain = fine_tuned({"4": " 3 + 3 = 6\n#### 6"})
    plain.generation_config.max_new_tokens = 20
    plain.save_pretrained(tmp_path / "plain"), tokenizer().save_pretrained(tmp_path / "plain")
    (rows := tmp_path / "rows.csv").write_text("question,answer\n4,6\n")
    run(capsys, "eval", tmp_path / "plain", rows, "--output_dir", tmp_path, "--reasoning", "explicit")
    assert json.loads((tmp_path / "predictions.jsonl").read_text())["answer"] == "6"


def test_the_trainer_the_card_eval_and_inspect_give_one_verdict(folder, tmp_path, capsys):
    rows, out = folder / "rows.csv", tmp_path / "out"
    flags = [
        "--dataset_name",
        rows,
        "--eval_dataset_name",
        rows,
        "--output_dir",
        out,
        "--use_cpu",
        "--learning_rate",
        0,
    ]
    trained = run(capsys, "train", "--model_name_or_path", folder / "out", "--max_steps", 1, *flags)
    verdict = json.loads((out / "results.json").read_text())["verdict"]
    page = ["--output", tmp_path / "page.html"]
    others = [
        run(capsys, "eval", out, rows, "--controls", "--output_dir", tmp_path),
        run(capsys, "inspect", out, "--dataset_name", rows, *page),
        run(capsys, "inspect", out, "4", *page),
        *(html.unescape(path.read_text()) for path in (out / "README.md", tmp_path / "page.html")),
    ]
    assert [verdict["text"] in text for text in (trained, *others)] == [True] * 6
    assert verdict["accuracy"]["latent"] == 1 and "other_latents" in verdict["gain"]
    assert "untested" in run(capsys, "inspect", folder / "out", "4", *page)


@pytest.mark.parametrize("enough", [8, 9])
def test_data_and_train_say_when_the_rows_are_few(enough, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("hf_latent.data.summary.FEW_ROWS", enough)
    assert main(["data", "task:chain3", "--split", "train[:8]"]) == 0
    flags = f"--model_name_or_path tiny --dataset_name task:chain3 --max_steps 1 --use_cpu --output_dir {tmp_path}"
    assert main(["train", *flags.split(), "--dataset_train_split", "train[:8]"]) == 0
    assert capsys.readouterr().out.count("8 rows may be too few") == (2 if enough > 8 else 0)


@pytest.mark.slow
def test_a_run_that_is_interrupted_while_it_measures_says_how_to_go_on(tmp_path, capsys, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    out, last = tmp_path / "out", tmp_path / "out/checkpoint-2"
    train = "train --model_name_or_path tiny --dataset_name task:chain3 --dataset_train_split train[:100] --use_cpu"
    train = [*train.split(), "--max_steps", "2", "--validation_size", "4", "--output_dir", str(out)]
    with monkeypatch.context() as patch:
        patch.setattr("hf_latent.training.methods.readable.method.choose_threshold", interrupt)
        assert main(train) == 130
    assert f"interrupted; add --resume_from_checkpoint last to go on from {last}\n" in capsys.readouterr().err
    (out / "checkpoint-3").mkdir()
    (out / "checkpoint-3/config.json").write_text("{}")  # A save that was cut short.
    monkeypatch.setitem(sys.modules, "hf_latent.engines.llamacpp", None)  # As without the extra `gguf`.
    for verb in (f"export {out} {tmp_path}/whole", f"generate {out} 4", f"serve {out}", f"eval {out} task:chain3"):
        assert main(verb.split()) == 1
        assert f"or name a checkpoint of it, such as {last}\n" in capsys.readouterr().err
    run(capsys, "generate", out, "4", "--subfolder", last.name)
    assert main([*train, "--resume_from_checkpoint", "last"]) == 0
    said = capsys.readouterr()
    assert "each chunk_threshold's accuracy" in said.out and "chunk_threshold 0.97:   0%" in said.err
    run(capsys, "export", out, tmp_path / "whole")
