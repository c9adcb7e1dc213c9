"""What the trainer chooses where the user gave nothing, and that a resumed run keeps its own choices."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import TrainerCallback

from hf_latent import LatentForCausalLM, LatentTrainer, LatentTrainingArguments
from hf_latent.cli.train import build_trainer
from hf_latent.data.loading import as_examples
from hf_latent.data.tasks import generate_rows
from hf_latent.training.methods.readable.method import Readable
from hf_latent.training.methods.teacher_forcing import method as teacher_forcing
from hf_latent.training.runtime.muon import MuonWithAdamW
from hf_latent.training.runtime.update_log import WINDOW, CollapseMonitor
from hf_latent.training.setup.run_plan import plan_run
from hf_latent.training.step.dropout import dropout_rates
from hf_latent.training.step.method import RunRequest

from ..helpers import assert_close, backbone, latent_model, lora, loss_and_gradients, tokenizer, trainer_for

FORMAT_1 = Path(__file__).parents[1] / "model/format_1"


def default_trainer(folder, model=None, peft_config=None, optimizers=(None, None), **options):
    args = LatentTrainingArguments(str(folder), use_cpu=True, **options)
    model = model or latent_model("gpt2", base={"resid_pdrop": 0.1})
    return LatentTrainer(
        model, args, train_dataset=generate_rows("chain", size=8), peft_config=peft_config, optimizers=optimizers
    )


def dropout_of(trainer):
    return trainer.model.backbone.transformer.h[0].mlp.dropout.p


def test_lora_gets_the_tuned_recipe_and_training_every_weight_the_stock_one(tmp_path):
    tuned, stock = default_trainer(tmp_path, peft_config=lora()), default_trainer(tmp_path)
    assert isinstance(tuned.create_optimizer(), MuonWithAdamW) and isinstance(
        stock.create_optimizer(), torch.optim.AdamW
    )
    assert (tuned.args.warmup_steps, dropout_of(tuned)) == (0.03, 0) and tuned.args.learning_rate >= 1e-3
    assert (stock.args.warmup_steps, dropout_of(stock), stock.args.learning_rate) == (0, 0.1, 5e-5)


def test_an_optimizer_of_the_users_choice_turns_muon_off(tmp_path):
    assert isinstance(default_trainer(tmp_path, peft_config=lora(), optim="sgd").create_optimizer(), torch.optim.SGD)
    with pytest.raises(ValueError, match="use_muon would ignore optim"):
        default_trainer(tmp_path, optim="sgd", use_muon=True)


def test_a_wider_model_gets_a_lower_rate(tmp_path):
    narrow, wide = (
        default_trainer(tmp_path, latent_model(base={"hidden_size": size, "num_hidden_layers": 1}), lora()).args
        for size in (768, 1536)
    )
    assert wide.learning_rate == narrow.learning_rate / 2


@pytest.mark.parametrize(
    ("given", "steps", "expected"), [({}, 9, 9), ({}, 40, 24), ({}, 0, 6), ({"num_latent_steps": 6}, 9, 6)]
)
def test_the_number_of_unrolled_latents_fits_the_rows_unless_it_was_given(given, steps, expected):
    rows = [{"prompt": "4", "steps": ["1"] * count, "completion": "2"} for count in [steps] * 39 + [steps + steps // 4]]
    model = LatentForCausalLM.from_backbone(backbone(), tokenizer(), **given)
    assert trainer_for(model, rows=rows, latent_training="unrolled").model.config.num_latent_steps == expected
    # Only the first trainer may choose.
    assert trainer_for(model).model.config.num_latent_steps == expected


class NoteAndRemoveDropout(TrainerCallback):
    """Masks are drawn in another order than in format 1, so only a run without them can be compared."""

    def on_train_begin(self, args, state, control, model, **kwargs):
        rates = dropout_rates(model.backbone)
        self.had_dropout = any(rates.values())
        for module, name in rates:
            setattr(module, name, 0.0)


@pytest.mark.parametrize("dropout", [False, True])
def test_a_training_checkpoint_of_format_1_resumes_under_the_defaults_that_it_was_started_with(tmp_path, dropout):
    """The expected weights are those that format 1's own code reached from this checkpoint, without dropout."""
    shutil.copytree(FORMAT_1 / "run", tmp_path / "run")
    flags = json.loads((FORMAT_1 / "run/flags.json").read_text()) + ([] if dropout else ["--disable_dropout"])
    folders = ["--model_name_or_path", str(FORMAT_1 / "run/base"), "--output_dir", str(tmp_path / "run")]
    trainer = build_trainer([*flags, *folders, "--resume_from_checkpoint", "last"])
    trainer.add_callback(noted := NoteAndRemoveDropout())
    assert trainer.train().global_step == 4 and trainer.model.config.num_latent_steps == 6
    expected, weights = load_file(FORMAT_1 / "run/expected.safetensors"), trainer.model.stored_weights()[1]
    assert noted.had_dropout == dropout
    assert_close({name: weights[name] for name in expected}, expected, 2e-6)


def test_a_training_checkpoint_of_format_2_resumes_unrolled(tmp_path, monkeypatch):
    """The expected weights are those that format 2's own code reached, with Muon in fp32."""
    monkeypatch.setattr("hf_latent.training.runtime.muon._multiplies_in_bf16", lambda device: False)
    run = FORMAT_1.with_name("format_2") / "run"
    shutil.copytree(run, tmp_path / "run")
    folders = ["--model_name_or_path", str(FORMAT_1 / "run/base"), "--output_dir", str(tmp_path / "run")]
    flags = json.loads((run / "flags.json").read_text())
    trainer = build_trainer([*flags, *folders, "--resume_from_checkpoint", "last"])
    assert trainer.args.latent_training == "unrolled" and trainer.train().global_step == 4
    expected, weights = load_file(run / "expected.safetensors"), trainer.model.stored_weights()[1]
    assert_close({name: weights[name] for name in expected}, expected, 2e-5)


@pytest.mark.parametrize(("name", "pmps_weight"), [("format_3", 3), ("format_4", 0.1)])
def test_a_later_training_checkpoint_resumes_with_its_own_modules_and_weights(name, pmps_weight, tmp_path, monkeypatch):
    """The expected weights are those that the format's own code reached, with Muon in fp32. Format 4's is readable."""
    monkeypatch.setattr("hf_latent.training.runtime.muon._multiplies_in_bf16", lambda device: False)
    monkeypatch.setitem(teacher_forcing.WEIGHTS, "pmps", 0.1)
    monkeypatch.setitem(teacher_forcing.DEFAULTS, "latent_noise", 0.9)
    defaults = Readable.defaults(None, None) | {"pmps_weight": 2, "chunk_weight": 2}
    monkeypatch.setattr(Readable, "defaults", classmethod(lambda *_: defaults))
    run = FORMAT_1.with_name(name) / "run"
    shutil.copytree(run, tmp_path / "run")
    folders = ["--model_name_or_path", str(FORMAT_1 / "run/base"), "--output_dir", str(tmp_path / "run")]
    flags = json.loads((run / "flags.json").read_text())
    trainer = build_trainer([*flags, *folders, "--resume_from_checkpoint", "last"])
    assert trainer.train().global_step == 4 and trainer.args.pmps_weight == pmps_weight
    expected, weights = load_file(run / "expected.safetensors"), trainer.model.stored_weights()[1]
    assert_close({name: weights[name] for name in expected}, expected, 2e-5)


def test_a_resumed_run_keeps_its_choices_when_the_defaults_change(tmp_path, monkeypatch):
    saves = {"peft_config": lora(), "max_steps": 3, "save_steps": 2}
    first = default_trainer(tmp_path, **saves)
    first.train()
    monkeypatch.setitem(teacher_forcing.WEIGHTS, "halt", 5.0)
    monkeypatch.setitem(teacher_forcing.DEFAULTS, "latent_noise", 0.9)
    monkeypatch.setattr("hf_latent.training.setup.defaults.MUON_RATE", 0.1)
    second = default_trainer(tmp_path, **saves)
    second.train(str(tmp_path / "checkpoint-2"))
    assert_close(second.model.state_dict(), first.model.state_dict(), 0)


def test_planning_a_run_changes_nothing_that_it_is_given():
    model, args = LatentForCausalLM.from_backbone(backbone(), tokenizer()), LatentTrainingArguments(use_cpu=True)
    rows = as_examples([{"prompt": "4", "steps": ["1"] * 9, "completion": "2"}])
    given = (model.config, model.generation_config, args)
    before, request = (
        [part.to_dict() for part in given],
        RunRequest(rows, frozenset(["num_latent_steps"]), uses_lora=True),
    )
    plan = plan_run(model.config, model.generation_config, model.tokenizer, args, request)
    assert [part.to_dict() for part in given] == before
    assert (plan.config.is_readable, plan.config.num_latent_steps, plan.args.use_muon) == (True, 68, True)


class FlattenPrototypes(TrainerCallback):
    """Equal prototypes give every token equal scores, which is what a collapse comes to."""

    def on_step_begin(self, args, state, control, model, **kwargs):
        model.pmps.prototypes.weight.data.fill_(1)


@pytest.mark.parametrize("target", ["shared", "embeddings"])
def test_flat_scores_collapse_only_the_shared_target_which_is_said_once_and_on_the_card(target, tmp_path, caplog):
    trainer = trainer_for(latent_model(), tmp_path, pmps_target=target, max_steps=WINDOW + 5, logging_steps=100)
    trainer.add_callback(FlattenPrototypes())
    trainer.train()
    trainer.save_model()
    collapses = target == "shared"
    assert caplog.text.count("set pmps_target='embeddings'") == caplog.text.count("PMPS has collapsed") == collapses
    assert ("PMPS had collapsed" in (tmp_path / "README.md").read_text()) == collapses


def test_the_default_target_does_not_depend_on_the_weights_that_pmps_trains():
    trainer = trainer_for(latent_model())
    before = loss_and_gradients(trainer)[0]["pmps/code_entropy_cot"]
    for weight in trainer.model.pmps.parameters():
        weight.data.fill_(1)
    assert loss_and_gradients(trainer)[0]["pmps/code_entropy_cot"] == before < math.log(96) - 0.5


@pytest.mark.parametrize(
    ("loss", "entropy", "collapsed"), [(4.566, 4.54, True), (4.564, 4.38, True), (4.507, 3.01, False), (0, 0, False)]
)
def test_the_monitor_tells_measured_collapses_from_live_runs_and_batches_without_chains(loss, entropy, collapsed):
    monitor = CollapseMonitor(96, "shared")
    for _ in range(WINDOW):
        monitor.observe(loss, entropy, warn=False)
    assert monitor.is_collapsed == collapsed


@pytest.mark.parametrize("disable_tqdm", [True, False])
def test_the_log_is_a_short_line_and_ends_by_saying_whether_the_latents_matter(disable_tqdm, tmp_path, capsys):
    rows = generate_rows("chain", size=4)
    trainer = trainer_for(latent_model(), tmp_path, eval_rows=rows, eval_strategy="steps", disable_tqdm=disable_tqdm)
    trainer.train()
    trainer.save_model()
    first, held_out, *_, last = capsys.readouterr().out.splitlines()
    entry = trainer.state.log_history[0]
    assert first.startswith(f"1/2  loss {entry['loss']:.3f}  answer {entry['loss/answer']:.3f}") and len(first) < 130
    assert "entropy" not in first and "pmps/code_entropy_cot" in entry and "eval_accuracy 0.0%  eval_step" in held_out
    assert all("no evidence that the latents matter" in text for text in (last, (tmp_path / "README.md").read_text()))


def test_a_chain_that_takes_the_longest_wording_of_every_step_fits_the_default_limit():
    rows = generate_rows("arithmetic16", size=200)
    trainer = trainer_for(latent_model(num_latent_steps=0, base={"max_position_embeddings": 2048}), rows=rows)
    longest_step = max((step for row in trainer.train_dataset for step in row["step_ids"]), key=len)
    assert trainer.model.generation_config.max_new_tokens > len(trainer.encoder.written_ids([longest_step] * 16)) + 2
