"""The benchmarks run to their reports, on a tiny model and local rows."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from .helpers import backbone, tokenizer, with_random_gates

ROOT = Path(__file__).parents[1]


def run(script, *options):
    command = [sys.executable, ROOT / "benchmarks" / script, *options]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.mark.parametrize(
    ("script", "model", "options", "key"),
    [
        (
            "decode.py",
            "latent",
            [
                "--questions",
                2,
                "--agreement_questions",
                2,
                "--tokens",
                9,
                "--batch_sizes",
                1,
                2,
                "--assistant_layers",
                2,
            ],
            "batch 1",
        ),
        ("exit_costs.py", "latent", ["--passes", 1], "exit at depth 2, exit vocabulary"),
        ("latency.py", "base", ["--questions", 2], "latent_against_prose"),
        (
            "serve.py",
            "base",
            ["--concurrency", 2, "--rounds", 1, "--fewest_requests", 1, "--only", "latents, batched"],
            "latents, batched",
        ),
        ("train_step.py", "base", ["--rows", 2, "--only", "ours", "CODI's schedule"], "ratios"),
    ],
)
def test_a_benchmark_writes_its_ratios_with_the_hardware(tmp_path, script, model, options, key):
    backbone().save_pretrained(tmp_path / "base")
    tokenizer().save_pretrained(tmp_path / "base")
    with_random_gates("llama", exit_vocab_size=8).save_pretrained(tmp_path / "latent")
    (data := tmp_path / "data").mkdir()
    for split in ("train", "test"):
        row = {"question": "1 + 1 ?", "answer": "So <<1+1=2>>2\n#### 2"}
        (data / f"{split}.jsonl").write_text((json.dumps(row) + "\n") * 2)
    run(
        script, "--model", tmp_path / model, "--data", data, "--repeats", 1, "--output", tmp_path / "out.json", *options
    )
    report = json.loads((tmp_path / "out.json").read_text())
    assert report["hardware"] and report["results"][key]


def test_the_families_that_need_special_care_pass_the_sweep_or_are_refused_by_name(tmp_path):
    passing = [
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
    assert all("cache" in results[name]["shortcuts"] for name in passing if name != "falcon_h1")


def test_the_manuals_table_of_families_is_the_recorded_sweep():
    results = json.loads((ROOT / "benchmarks/results/families.json").read_text())
    assert (
        set(
            re.findall(
                r"`(\w+)`", (ROOT / "docs/families.md").read_text().partition("## The sweep")[2].partition("\n## ")[0]
            )
        )
        >= results.keys()
    )
    assert {result["outcome"] for result in results.values()} == {"passes", "refused"}


def test_the_ablation_keeps_its_finished_runs(tmp_path):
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
    assert "graph, codi, seed 0" in run("ablation.py", *options)
    assert "seed 0" not in (again := run("ablation.py", *options)) and "| graph | codi |" in again
    assert (tmp_path / "curves.png").exists() and "| codi with distill_weight: 3 |" in again
    settings = [json.loads(path.read_text())["settings"] for path in tmp_path.glob("*/codi/results.json")]
    assert sorted((run["distill_weight"], run["num_latent_steps"]) for run in settings) == [(1, 2), (3, 2)]
