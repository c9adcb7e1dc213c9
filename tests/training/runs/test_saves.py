"""Every write, rename and delete of a save fails in turn. A whole model must remain, and no mix of two may load."""

import errno
import functools
import io
import itertools
import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModel, TrainerCallback

from hf_latent import LatentForCausalLM
from hf_latent.hub.checkpoint_folders import checkpoints_in, is_complete, last_checkpoint
from hf_latent.model.checkpoint import save as checkpoint_save
from hf_latent.model.checkpoint.upload import stamp

from ...helpers import assert_close, generate, latent_model, logits_of, lora, scramble, trainer_for, uneven_rows

CHANGES = {"os.rename", "os.remove", "os.rmdir", "os.link", "os.mkdir", "write"}
watchers = []


def audit(event, args):
    if watchers and event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR):
        event = "write"
    if watchers and event in CHANGES and not str(args[0]).endswith(".lock"):
        watchers[0]()


sys.addaudithook(audit)


class Killed(BaseException):
    pass


@contextmanager
def failing(index, kill, monkeypatch):
    """Change number `index` to the disk fails. After a kill, so does every later one. Yields the changes tried."""
    tried = []

    def watch():
        tried.append(None)
        if len(tried) == index + 1 or (kill and len(tried) > index):
            raise Killed if kill else OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        # These two write from compiled code, which Python's audit does not see.
        for module, name in ((torch, "save"), (checkpoint_save, "save_torch_state_dict")):
            write = getattr(module, name)
            patch.setattr(module, name, lambda *args, write=write, **options: watch() or write(*args, **options))
        patch.setattr(os, "fsync", lambda _: None)
        watchers.append(watch)
        try:
            with suppress(OSError, Killed):
                yield tried
        finally:
            watchers.clear()


@pytest.fixture(autouse=True)
def two_code_files(monkeypatch):
    """Each of the two dozen code files is handled alike."""
    monkeypatch.setattr(checkpoint_save, "shipped_code", lambda: {"modeling_latent.py": "", "exits_gates.py": ""})


def small_model(seed, latents):
    model = latent_model(
        seed=seed, num_latent_steps=latents, base={"num_hidden_layers": 1}, pmps_options={"hidden_mlp": 8}
    )
    model.model_card = stamp(str(latents).encode())
    return model


@pytest.mark.slow
@pytest.mark.parametrize("kill", [False, True], ids=["error", "kill"])
def test_a_save_over_a_model_leaves_the_old_one_or_the_new_one(kill, tmp_path, monkeypatch):
    models, found = {3: small_model(0, 3), 5: small_model(1, 5)}, set()
    models[3].save_pretrained(tmp_path / "old", max_shard_size="60KB")
    for index in itertools.count():
        folder = shutil.copytree(tmp_path / "old", tmp_path / str(index))
        with failing(index, kill, monkeypatch) as tried:
            models[5].save_pretrained(folder)
        loaded = (LatentForCausalLM if kill else AutoModel).from_pretrained(folder)
        found.add(latents := loaded.config.num_latent_steps)
        assert_close(loaded.state_dict(), models[latents].state_dict(), 0)
        assert loaded.model_card == models[latents].model_card
        if index % 5 == 0:
            models[5].save_pretrained(folder)
            assert not list(folder.glob("_*")) and not list(folder.glob("model-*"))
        if len(tried) <= index:
            break
    assert found == {3, 5} and index > 30


@functools.cache
def initial_rate(optimizer_file):
    return torch.load(io.BytesIO(optimizer_file))["param_groups"][0]["initial_lr"]


def contents(checkpoint):
    """The files, whose run the weights, the optimizer's state and the trainer's state each belong to."""
    rate = initial_rate((checkpoint / "optimizer.pt").read_bytes())
    start = load_file(checkpoint / "model.safetensors")["thinker.start"].tolist()
    history = json.loads((checkpoint / "trainer_state.json").read_text())["log_history"]
    return sorted(path.name for path in checkpoint.iterdir()), rate, start, history[0]["loss"]


@pytest.mark.slow
@pytest.mark.parametrize("kill", [False, True], ids=["error", "kill"])
@pytest.mark.parametrize("case", ["plain", "overwriting", "rewound"])
def test_a_training_checkpoint_replaces_others_only_once_it_is_whole(case, kill, tmp_path, monkeypatch):
    saves = {"save_strategy": "steps", "save_steps": 1}
    trainer_for(small_model(0, 3), tmp_path / "old", max_steps=3, **saves).train()
    old, folder = {path.name: contents(path) for path in checkpoints_in(tmp_path / "old")}, tmp_path / "run"
    options = {"plain": {"max_steps": 4, "save_total_limit": 1}, "overwriting": {"overwrite_output_dir": True}}
    trainer = trainer_for(small_model(1, 3), folder, learning_rate=0.5, **saves | options.get(case, {}))
    trainer.train()
    trainer.output_directory.is_owned = False
    new, name = contents(last_checkpoint(folder)), last_checkpoint(folder).name
    resume = {"plain": True, "rewound": folder / "checkpoint-1"}.get(case)
    for index in itertools.count():
        shutil.rmtree(folder), shutil.copytree(tmp_path / "old", folder)
        trainer.output_directory.is_owned = False
        trainer.output_directory.claim(resume)
        with failing(index, kill, monkeypatch) as tried:
            trainer._save_checkpoint(trainer.model, None)
        # What the next run does first.
        trainer.output_directory.claim(True)
        left = {path.name: contents(path) for path in checkpoints_in(folder) if is_complete(path) and path.name == name}
        if left.get(name) != new:
            assert {path.name: contents(path) for path in checkpoints_in(folder)} == old
        elif case == "rewound":
            assert contents(folder / "checkpoint-3") == old["checkpoint-3"]
        assert not list(folder.glob("_*"))
        if len(tried) <= index:
            break
    assert left == {name: new} and index > 30
    assert len(checkpoints_in(folder)) == (3 if case == "rewound" else 1)


class Preempt(TrainerCallback):
    def on_substep_end(self, args, state, control, **kwargs):
        if state.global_step == 1:
            os.kill(os.getpid(), signal.SIGTERM)


def test_sigterm_saves_at_the_next_update_and_exits_and_the_run_resumes_exactly(tmp_path):
    options = {"max_steps": 4, "gradient_accumulation_steps": 2, "per_device_train_batch_size": 2}
    stopped, resumed, whole = (trainer_for(latent_model(), folder, **options) for folder in (tmp_path, tmp_path, None))
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    stopped.add_callback(Preempt())
    with pytest.raises(SystemExit, match="143"):
        stopped.train()
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint-2"]
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    resumed.train(True), whole.train()
    assert_close(resumed.model.state_dict(), whole.model.state_dict(), 0)


def test_sigterm_to_the_data_loaders_workers_too_still_saves(tmp_path):
    class PreemptAll(TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            workers = [str(child.pid) for child in multiprocessing.active_children()]
            subprocess.run(["sh", "-c", f"kill {os.getpid()} {' '.join(workers)}; sleep 0.5"], check=True)
            assert workers

    trainer = trainer_for(latent_model(), tmp_path, max_steps=4, dataloader_num_workers=1)
    trainer.add_callback(PreemptAll())
    with pytest.raises(SystemExit, match="143"):
        trainer.train()
    assert last_checkpoint(tmp_path).name == "checkpoint-1"


def test_resuming_the_last_checkpoint_warns_if_an_earlier_one_is_newer(tmp_path, caplog):
    saves = {"save_strategy": "steps", "save_steps": 1}
    trainer_for(latent_model(), tmp_path, max_steps=3, **saves).train()
    trainer_for(latent_model(), tmp_path, max_steps=2, **saves).train(str(tmp_path / "checkpoint-1"))
    trainer_for(latent_model(), tmp_path, max_steps=3).train(True)
    assert "checkpoint-2 was written later" in caplog.text


def test_with_the_stock_option_train_returns_after_sigterm(tmp_path):
    trainer = trainer_for(
        latent_model(),
        tmp_path,
        uneven_rows(16),
        max_steps=4,
        gradient_accumulation_steps=2,
        enable_jit_checkpoint=True,
    )
    trainer.add_callback(Preempt())
    assert trainer.train().global_step == 2 and last_checkpoint(tmp_path).name == "checkpoint-2"


@pytest.mark.parametrize("family", ["llama", "gpt2"], ids=["untied", "tied"])
@pytest.mark.parametrize("indices", [[3, 4], "by module"])
def test_trainable_tokens_train_save_load_and_merge(family, indices, tmp_path):
    indices = {"lm_head" if family == "llama" else "wte": [3, 4]} if indices == "by module" else indices
    trainer = trainer_for(latent_model(family), tmp_path, peft_config=lora(trainable_token_indices=indices))
    trainer.train()
    deltas = [module for name, module in trainer.model.named_modules() if name.endswith("trainable_tokens_delta")]
    scramble(*deltas)
    trainer.save_model()
    loaded, ids = AutoModel.from_pretrained(tmp_path), torch.tensor([[3, 4, 5]])
    assert deltas
    assert_close(logits_of(generate(loaded)), logits_of(generate(trainer.model)), 0)
    assert_close(loaded.merge_adapters()(ids).logits, trainer.model(ids).logits)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model.add_module("probe", torch.nn.Linear(2, 2)), "probe.weight would be trained but not saved"),
        (lambda model: model.backbone.add_module("probe", torch.nn.Linear(2, 2)), "no place in the model for probe"),
        (lambda model: setattr(model.backbone.config, "intermediate_size", 8), "wrong shape"),
        (lambda model: setattr(model.config, "mine", object()), "could not be loaded again"),
    ],
)
def test_what_could_not_be_saved_and_rebuilt_is_refused_before_training(change, message):
    change(model := latent_model())
    with pytest.raises(ValueError, match=message):
        trainer_for(model)
