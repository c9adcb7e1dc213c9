"""No fault may lose work that was already saved."""

import errno
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from transformers import AutoModel

from hf_latent.model.checkpoint import save as checkpoint_save

from ...helpers import assert_close, latent_model, trainer_for

SAVES = {"save_strategy": "steps", "save_steps": 2, "max_steps": 6, "save_total_limit": 1}
KILLED = f"""
import os, signal, sys, torch
from tests.helpers import latent_model, trainer_for

save = torch.save

def save_then_die(value, path):
    save(value, path)
    if "checkpoint-4" in str(path):
        os.truncate(path, 100)
        os.kill(os.getpid(), signal.SIGKILL)

torch.save = save_then_die
trainer_for(latent_model(), sys.argv[1], **{SAVES}).train()
"""


def assert_resumes_to_the_uninterrupted_weights(folder):
    AutoModel.from_pretrained(folder / "checkpoint-2")
    resumed, whole = trainer_for(latent_model(), folder, **SAVES), trainer_for(latent_model(), **SAVES)
    resumed.train(resume_from_checkpoint=True)
    whole.train()
    assert_close(resumed.model.state_dict(), whole.model.state_dict(), 0)
    assert [path.name for path in folder.iterdir()] == ["checkpoint-6"]


@pytest.mark.slow
def test_a_kill_during_a_save_leaves_the_previous_checkpoint_and_resume_finds_it(tmp_path):
    done = subprocess.run([sys.executable, "-c", KILLED, tmp_path], cwd=Path(__file__).parents[3], capture_output=True)
    assert done.returncode == -signal.SIGKILL and list(tmp_path.glob("_saving-*/optimizer.pt"))
    assert_resumes_to_the_uninterrupted_weights(tmp_path)


def fill_the_disk(monkeypatch, when):
    write = checkpoint_save.save_torch_state_dict

    def half_written(weights, folder, **options):
        write(weights, folder, **options)
        if when in str(folder):
            (folder / "model.safetensors").write_bytes(b"cut")
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(checkpoint_save, "save_torch_state_dict", half_written)


@pytest.mark.slow
def test_a_full_disk_leaves_the_previous_checkpoint_and_resume_finds_it(tmp_path, monkeypatch):
    fill_the_disk(monkeypatch, "checkpoint-4")
    with pytest.raises(OSError, match="could not save.*No space left"):
        trainer_for(latent_model(), tmp_path, **SAVES).train()
    monkeypatch.undo()
    assert_resumes_to_the_uninterrupted_weights(tmp_path)


def test_the_run_being_replaced_stays_until_the_new_one_has_saved(tmp_path, monkeypatch):
    trainer_for(latent_model(), tmp_path, **SAVES).train()
    fill_the_disk(monkeypatch, "")
    with pytest.raises(OSError, match="No space"):
        trainer_for(latent_model(), tmp_path, overwrite_output_dir=True, **SAVES).train()
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-6"]


def test_a_failed_save_over_a_model_leaves_that_model(tmp_path, monkeypatch):
    latent_model().save_pretrained(tmp_path)
    before = sorted(tmp_path.iterdir())
    fill_the_disk(monkeypatch, "")
    with pytest.raises(OSError, match="No space"):
        latent_model(seed=1, num_latent_steps=5).save_pretrained(tmp_path)
    assert_close(AutoModel.from_pretrained(tmp_path).state_dict(), latent_model().state_dict(), 0)
    assert sorted(tmp_path.iterdir()) == before


class Explodes(nn.Module):
    """From the third update on, its loss or only its gradient is not finite."""

    def __init__(self, only_gradient):
        super().__init__()
        self.only_gradient = only_gradient

    def forward(self, states):
        zero = states.latent_states.float().sum() * 0
        return (zero.sqrt() if self.only_gradient else 1 / zero) if states.progress > 0.3 else zero, {}


@pytest.mark.parametrize(
    ("only_gradient", "message"),
    [(False, "loss/mine is not finite at update 3"), (True, "gradient is not finite at update 3")],
)
def test_a_non_finite_loss_stops_the_run_before_a_bad_weight_exists(tmp_path, only_gradient, message):
    trainer = trainer_for(latent_model(), tmp_path, extra_losses={"mine": (Explodes(only_gradient), 1.0)}, **SAVES)
    with pytest.raises(FloatingPointError, match=message):
        trainer.train()
    assert all(weight.isfinite().all() for weight in trainer.model.parameters())
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-2"]


def test_a_weight_that_is_not_finite_is_never_saved(tmp_path):
    trainer = trainer_for(latent_model(), tmp_path)
    trainer.model.thinker.end.data[0] = float("inf")
    with pytest.raises(FloatingPointError, match=r"thinker\.end"):
        trainer.save_model()
    assert not list(tmp_path.iterdir())


def test_the_updates_that_fp16_skips_do_not_stop_the_run():
    trainer = trainer_for(latent_model(), max_steps=12)
    # Accelerate makes no scaler on a CPU, so it is given torch's, with a scale that overflows at first.
    scaler = trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24, backoff_factor=1 / 16)
    trainer.accelerator.native_amp, trainer.accelerator.state._mixed_precision = True, "fp16"
    trainer.model.forward = torch.autocast("cpu", torch.float16)(trainer.model.forward)
    try:
        trainer.train()
    finally:
        trainer.accelerator.state._reset_state()
    losses = [entry["loss/answer"] for entry in trainer.state.log_history if "loss/answer" in entry]
    assert scaler.get_scale() < 2.0**24 and losses[-1] < losses[0]
    assert all(weight.isfinite().all() for weight in trainer.model.parameters())


def test_a_folder_that_holds_another_run_is_replaced_only_on_request(tmp_path):
    trainer_for(latent_model(), tmp_path, **SAVES).train()
    with pytest.raises(FileExistsError, match="already holds a run"):
        trainer_for(latent_model(), tmp_path).train()
    assert (tmp_path / "checkpoint-6").exists()
    trainer_for(latent_model(), tmp_path, overwrite_output_dir=True, **SAVES | {"max_steps": 2}).train()
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-2"]


def test_a_replaced_run_stays_until_the_new_one_has_something_to_save(tmp_path):
    trainer_for(latent_model(), tmp_path, **SAVES).train()
    failing = {"extra_losses": {"mine": (Explodes(False), 1.0)}, "overwrite_output_dir": True}
    with pytest.raises(FloatingPointError):
        trainer_for(latent_model(), tmp_path, **failing).train()
    AutoModel.from_pretrained(tmp_path / "checkpoint-6")


def test_held_out_rows_that_are_too_long_fail_before_training():
    with pytest.raises(ValueError, match="over max_length"):
        trainer_for(latent_model(), eval_rows={"long": [{"prompt": "4 " * 200, "completion": "1"}]})


@pytest.mark.parametrize("place", [".", "checkpoint-100"])
def test_a_folder_that_holds_a_saved_model_is_a_run_too(tmp_path, place):
    latent_model().save_pretrained(tmp_path / place)
    with pytest.raises(FileExistsError):
        trainer_for(latent_model(), tmp_path).train()


def test_resuming_with_other_settings_or_without_a_checkpoint_is_refused(tmp_path):
    with pytest.raises(ValueError, match="no whole checkpoint"):
        trainer_for(latent_model(), tmp_path).train(resume_from_checkpoint=True)
    trainer_for(latent_model(), tmp_path, **SAVES).train()
    with pytest.raises(ValueError, match="num_latent_steps=3"):
        trainer_for(latent_model(num_latent_steps=4), tmp_path, **SAVES).train(resume_from_checkpoint=True)


def test_saving_without_training_does_not_replace_another_run_either(tmp_path):
    latent_model().save_pretrained(tmp_path)
    with pytest.raises(FileExistsError):
        trainer_for(latent_model(seed=1), tmp_path).save_model()
