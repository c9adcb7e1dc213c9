"""Two gloo ranks, started by `accelerate launch` from the shipped configs, against one process."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from transformers import AutoModel

from ...helpers import assert_close, free_port, latent_model, trainer_for
from ...readable.models import learnt, new_model
from . import rewarded_ranks
from .ranks import VARIANTS, run

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[3]
RESUMED = {
    "resumed": "adam",
    "forced-resumed": "forced-adam",
    "readable-resumed": "readable-adam",
    "old-resumed": "old",
}


def launch(engine, *arguments):
    config = ["--config_file", ROOT / f"recipes/accelerate/{engine}.yaml", "--main_process_port", free_port()]
    command = [sys.executable, "-m", "accelerate.commands.launch", *config, "-m", *arguments]
    done = subprocess.run(list(map(str, command)), cwd=ROOT, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, (
        "\n".join(line for line in done.stderr.splitlines() if "[rank0]" in line) or done.stderr
    )


def weights(folder):
    return AutoModel.from_pretrained(folder).state_dict()


@pytest.mark.parametrize("engine", ["ddp", "fsdp2"])
def test_two_ranks_train_evaluate_save_and_resume_like_one_process(engine, tmp_path):
    launch(engine, "tests.training.runs.ranks", tmp_path)
    for variant in VARIANTS:
        report, alone = (
            json.loads((tmp_path / variant / "report.json").read_text()),
            run(tmp_path / f"{variant}-alone", variant, 1),
        )
        assert (report["world_size"], alone["world_size"]) == (2, 1)
        assert set(report["sharded"]) == {engine == "fsdp2"}
        assert (
            len([name for name in report["logs"][0] if name.startswith("loss/")])
            == {"lora": 12, "full": 11, "methods": 14, "forced": 9, "readable": 6}[variant]
        )
        for ours, expected in zip(report["logs"], alone["logs"], strict=True):
            assert ours == pytest.approx(expected, abs=1e-3, rel=1e-3)
        assert report["eval_loss"] == pytest.approx(alone["eval_loss"], abs=1e-4)
        assert report["findings"] == alone["findings"]
        assert ("measured" in alone["findings"]) == (report["tokens_per_latent"] > 1.1) == (variant == "readable")
        assert report["answers"] == alone["answers"] and len(report["answers"]) == 5
        assert_close(weights(tmp_path / variant), weights(tmp_path / f"{variant}-alone"), 1e-4)
    for resumed, whole in RESUMED.items():
        assert_close(weights(tmp_path / resumed), weights(tmp_path / whole), 1e-6)
    assert [path.parent.name for path in tmp_path.glob("preempted/*/rng_state_1.pth")] == ["checkpoint-2"]


def test_two_ranks_learn_from_rewards_like_one_process(tmp_path):
    start = learnt(new_model(base={"initializer_range": 0.05}), tmp_path / "start")
    launch("ddp", "tests.training.runs.rewarded_ranks", start, tmp_path / "two")
    rewarded_ranks.run(start, tmp_path / "one", 1)
    two, one = (json.loads((tmp_path / name / "results.json").read_text())["metrics"] for name in ("two", "one"))
    assert two == pytest.approx(one, abs=1e-4) and one["loss/kl"] > 0 < one["loss/chunk"] and "eval_reward" in one
    assert_close(weights(tmp_path / "two"), weights(tmp_path / "one"), 1e-5)


def test_the_command_trains_on_two_ranks(tmp_path):
    small = [
        "--max_steps",
        2,
        "--dataset_train_split",
        "train[:300]",
        "--validation_size",
        5,
        "--use_cpu",
        "--output_dir",
        tmp_path,
    ]
    launch("ddp", "hf_latent", "train", "--config", "recipes/demo.yaml", *small)
    assert json.loads((tmp_path / "results.json").read_text())["settings"]["global_batch"] == 64


def test_fsdp_in_one_process_is_refused_and_does_not_silently_run_unsharded(monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    with pytest.raises(ValueError, match="more than one process"):
        trainer_for(latent_model())
