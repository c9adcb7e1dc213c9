"""The benchmarks run to their reports, on a tiny model and local rows."""

import importlib
import io
import json
import re
import subprocess
import sys
from collections import Counter
from contextlib import redirect_stdout
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from hf_latent.cli import main
from hf_latent.data.tasks import generate_rows
from hf_latent.engines.opening import open_engine
from hf_latent.evaluation import record_familiar

from .helpers import assert_close, latent_model, with_random_gates

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]


def run(script, *options):
    """Its `main` runs in this process, since importing the libraries again would take longer than the run."""
    with pytest.MonkeyPatch.context() as patch, redirect_stdout(io.StringIO()) as printed:
        patch.syspath_prepend(ROOT / "benchmarks")
        patch.setattr(sys, "argv", list(map(str, [ROOT / "benchmarks" / script, *options])))
        assert not importlib.import_module(script.removesuffix(".py")).main()
    return printed.getvalue()


@pytest.mark.parametrize(
    ("script", "config", "options", "key"),
    [
        ("decode.py", {}, "--questions 2 --tokens 9 --batch_sizes 1 2 --peer_tokens 2", "batch 2"),
        ("exit_costs.py", {"exit_map": "attention"}, "--passes 1", "a whole draft: its layers, map and head"),
        ("thinking.py", {"latent_exits": True, "latent_exit_threshold": 0.1}, "--questions 2", "both"),
        ("chunk_decoder.py", None, "", "seconds"),
        ("train_step.py", None, "--rows 2 --only ours --count_only", "ours"),
    ],
)
def test_a_benchmark_writes_its_results_with_the_hardware(tmp_path, script, config, options, key):
    if config is not None:
        model = with_random_gates("llama", exit_vocab_size=8, **config)
        model.generation_config.max_new_tokens = 2
        model.save_pretrained(tmp_path / "model")
    (data := tmp_path / "data").mkdir()
    for split in ("train", "test"):
        row = {"question": "1 + 1 ?", "answer": "So <<1+1=2>>2\n#### 2"}
        (data / f"{split}.jsonl").write_text((json.dumps(row) + "\n") * 2)
    source = "toy" if config is None else tmp_path / "model"
    run(script, "--model", source, "--data", data, "--repeats", 1, "--output", tmp_path / "out.json", *options.split())
    report = json.loads((tmp_path / "out.json").read_text())
    assert report["hardware"] and report["results"][key]


def results_of(script, tmp_path, *options):
    run(script, "--output", tmp_path / "out.json", *options)
    return json.loads((tmp_path / "out.json").read_text())["results"]


def test_the_benchmark_of_rewards_gives_the_supervised_run_more_updates_and_keeps_the_runs_that_ended(tmp_path):
    options = "--chains 20 --questions 216 --updates 2 --rewarded_updates 1 --replies 8 --test_rows 4 --held_out_rows 4"
    options = [*options.split(), "--output_dir", tmp_path / "runs"]
    first = results_of("grpo.py", tmp_path, *options, "--cost_updates", "0")["seed 0"]
    found = results_of("grpo.py", tmp_path, *options, "--cost_updates", "1")["seed 0"]
    assert found["more updates"]["updates"] >= found["start"]["updates"] == 2
    assert found.pop("with a cost")["latents"] and found == first


def small_recipe(tmp_path):
    rows = {"dataset_name": "task:chain3", "dataset_train_split": "train[:16]", "output_dir": str(tmp_path / "runs")}
    short = {"latent_training": "readable", "use_peft": True, "max_steps": 2, "max_new_tokens": 2}
    (path := tmp_path / "recipe.yaml").write_text(json.dumps({"model_name_or_path": "tiny"} | rows | short))
    return path


def test_a_tasks_baselines_are_those_of_compare_and_a_second_call_trains_only_what_is_new(tmp_path):
    options = [recipe := small_recipe(tmp_path), "task:chain3", "--split", "test[:2]"]
    first = results_of("tasks.py", tmp_path, *options)
    compared = f"compare --config {recipe} --test_dataset_name task:chain3 --test_split test[:2] --timed_rows 1"
    assert main([*compared.split(), "--output_dir", str(tmp_path / "compared")]) == 0
    models = json.loads((tmp_path / "compared/comparison.json").read_text())["models"]
    for kind, model in models.items():
        ours, theirs = (load_file(tmp_path / folder / kind / "model.safetensors") for folder in ("runs", "compared"))
        assert_close(ours, theirs, 0)
        assert (first[kind]["accuracy"], first[kind]["passes"]) == (model["accuracy"], model["passes"])
    again = results_of("tasks.py", tmp_path, *options, "--also", "teacher_forced")
    assert again.pop("teacher_forced")["latents"] and again == first


def test_only_a_tasks_chains_take_the_fewer_updates_that_are_asked_for(tmp_path):
    options = [small_recipe(tmp_path), "task:chain3", "--split", "test[:1]", "--chain_updates", "1"]
    found = results_of("tasks.py", tmp_path, *options)
    assert [found[kind]["training"]["updates"] for kind in ("latent", "chain", "answer_only")] == [2, 1, 2]


def test_more_seeds_train_a_tasks_latent_model_and_its_variants_again(tmp_path):
    options = [small_recipe(tmp_path), "task:chain3", "--split", "test[:1]", "--also", "no_pmps", "--more_seeds", "1"]
    found = results_of("tasks.py", tmp_path, *options)
    expected = {"latent": (0.1, 42), "no_pmps": (0, 42), "seed_1-latent": (0.1, 1), "seed_1-no_pmps": (0, 1)}
    assert found.keys() == {*expected, "chain", "answer_only", "commonest answer"}
    for name, values in expected.items():
        settings = json.loads((tmp_path / f"runs/{name}/results.json").read_text())["settings"]
        assert (settings.get("pmps_weight", 0), settings["seed"]) == values


def test_a_task_is_scored_again_when_only_its_answers_change(tmp_path):
    recipe, test = small_recipe(tmp_path), tmp_path / "test.jsonl"
    test.write_text('{"question": "1 + 2 ?", "answer": "no answer of two tokens"}')
    assert results_of("tasks.py", tmp_path, recipe, test)["answer_only"]["accuracy"] == 0
    (found,) = open_engine(str(tmp_path / "runs/answer_only")).predict(["1 + 2 ?"])
    test.write_text(json.dumps({"question": "1 + 2 ?", "answer": found.answer}))
    assert results_of("tasks.py", tmp_path, recipe, test)["answer_only"]["accuracy"] == 1


def test_a_teacher_forced_update_issues_at_most_twice_the_operations_of_stock_lora(tmp_path):
    options = ["--model", "llama-16-layers", "--only", "operations"]
    counts = results_of("update_cost.py", tmp_path, *options)["operations"]
    assert [1 < counts[f"{latents} latents"]["most of ours / stock"] <= 2 for latents in (6, 60)] == [True, True]


def test_multiplication_rows_are_right_and_leave_out_the_test_questions_in_either_order(tmp_path):
    # 21 * 43 = 63 + 840 = 903.
    (test := tmp_path / "2x2.txt").write_text("1 2 * 3 4||3 6 0 + 0 4 8 0 #### 3 0 9 0\n")
    run("multiplication.py", test, tmp_path, "--rows", "60000", "--width", "16")
    lines = (tmp_path / "train.txt").read_text().splitlines()
    numbers = [[int(part.replace(" ", "")[::-1]) for part in re.split(r"\*|\|\||\+|####", line)] for line in lines]
    assert all(a * b == low + high == product for a, b, low, high, product in numbers)
    factors = {(a, b) for a, b, *_ in numbers}
    assert len(factors) > 9000 and not {(21, 43), (43, 21)} & factors
    assert len(AutoTokenizer.from_pretrained(tmp_path / "base").tokenize("( 9 8 ) + 7 * 0")) == 8
    test.write_text("1 2 * 3 4||6 3 + 8 4 0 #### 3 0 9 0\n")
    with pytest.raises(ValueError, match="not in the form of the generated ones"):
        run("multiplication.py", test, tmp_path)


def test_the_gpu_report_runs_every_kind_of_job_at_toy_size(tmp_path):
    command = [sys.executable, ROOT / "benchmarks/gpu_report.py", "--toy", "--output", tmp_path / "report.json"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    report = json.loads((tmp_path / "report.json").read_text())
    has_gpu = torch.cuda.is_available()
    kinds = Counter(
        name.partition("/")[0] for name, job in report.items() if isinstance(job, dict) and "results" in job
    )
    assert kinds == {"training": 6, "answers": 1, "exits": 1, "serving": 1} | ({"tests": 1} if has_gpu else {})
    assert report["hardware"] and (has_gpu or "skipped" in report["tests"]["not_run"])


def test_the_families_that_need_special_care_pass_the_sweep_or_are_refused_by_name(tmp_path):
    passing = [
        "ctrl",
        "deepseek_v32",
        "falcon_h1",
        "gemma4_text",
        "glm4_moe",
        "llama4_text",
        "mistral3",
        "qwen2_5_vl",
        "qwen3_5_text",
    ]
    run("families.py", *passing, "mamba", "--output", tmp_path / "out.json")
    results = json.loads((tmp_path / "out.json").read_text())
    assert {name: result["outcome"] for name, result in results.items()} == dict.fromkeys(passing, "passes") | {
        "mamba": "refused"
    }
    assert all("cache" in results[name]["fast_paths"] for name in passing if name not in ("ctrl", "falcon_h1"))


def test_the_manuals_table_of_families_is_the_recorded_sweep():
    results = json.loads((ROOT / "benchmarks/results/families.json").read_text())
    table = (ROOT / "docs/families.md").read_text().partition("## The sweep")[2].partition("\n## ")[0]
    listed = {
        name: (outcome.startswith("Passes"), outcome == "Passes")
        for outcome, names in re.findall(r"^\| (.*) \| (`.*) \|$", table, re.MULTILINE)
        for name in re.findall(r"`(\w+)`", names)
    }
    assert listed == {
        name: (result["outcome"] == "passes", result.get("continuous_batching", False))
        for name, result in results.items()
    }
    assert {result["outcome"] for result in results.values()} == {"passes", "refused"}


def test_the_ablation_keeps_its_finished_runs(tmp_path, capfd):
    options = [
        ROOT / "recipes/ablation/codi.yaml",
        "--vary",
        "distill_weight: 3",
        "--set",
        "num_latent_steps: 2",
        "--tasks",
        "graph",
        "--seeds",
        0,
        "--updates",
        2,
        "--output_dir",
        tmp_path,
    ]
    run("ablation.py", *options)
    assert "graph, codi, seed 0" in capfd.readouterr().out
    assert "| graph | codi |" in (again := run("ablation.py", *options)) and "seed 0" not in capfd.readouterr().out
    assert (tmp_path / "curves.png").exists() and "| codi with distill_weight: 3 |" in again
    settings = [json.loads(path.read_text())["settings"] for path in tmp_path.glob("*/codi/results.json")]
    assert sorted((run["distill_weight"], run["num_latent_steps"]) for run in settings) == [(1, 2), (3, 2)]


def test_the_benchmark_of_unfamiliar_questions_counts_flags_and_wrong_answers(tmp_path):
    model = latent_model(base={"max_position_embeddings": 1024}, num_latent_steps=1)
    model.generation_config.max_new_tokens = 1
    record_familiar(model, generate_rows("arithmetic", "test", 100))
    model.save_pretrained(tmp_path / "model")
    options = ["--model", tmp_path / "model", "--familiar", 2, "--questions", 2, "--repeats", 1]
    results = results_of("unfamiliar.py", tmp_path, *options)
    assert (results["familiar"]["flagged"], results["symbols"]["wrong and flagged"]) == (0, 2)


def test_that_benchmark_asks_unrelated_requests_after_the_refund_policy(tmp_path):
    model = latent_model(base={"max_position_embeddings": 1024}, num_latent_steps=1)
    model.generation_config.max_new_tokens = 1
    record_familiar(model, generate_rows("refunds", "train", 100))
    model.save_pretrained(tmp_path / "model")
    options = ["--model", tmp_path / "model", "--data", "task:refunds", "--familiar", 1, "--questions", 4]
    results = results_of("unfamiliar.py", tmp_path, *options, "--repeats", 1)
    assert [results[kind]["questions"] for kind in ("familiar", "other wordings", "unrelated")] == [1, 4, 4]
    # The tiny tokenizer's pairs of bytes are all common, so only the two short requests stand out.
    assert results["unrelated"]["reasons"] == {"its count of tokens is N, and was N to N in training": 2}
