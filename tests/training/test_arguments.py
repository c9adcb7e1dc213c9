"""An argument means the same whether it was passed, assigned, copied or parsed."""

import copy
import dataclasses

import pytest

from hf_latent import LatentTrainer, LatentTrainingArguments
from hf_latent.cli.train import parse
from hf_latent.data.tasks import generate_rows
from hf_latent.training.arguments import PLANNED

from ..helpers import assert_close, latent_model, lora, trainer_for

QUIET = {"use_cpu": True, "max_steps": 3, "save_strategy": "no", "disable_tqdm": True}
# Each value is a default of some other run.
GIVEN = [
    {},
    {"latent_training": "unrolled", "learning_rate": 5e-5, "use_muon": False},
    {"pmps_weight": 0.5, "warmup_steps": 0},
]


def trainer_with(args, model=None):
    return LatentTrainer(
        model or latent_model(), args, train_dataset=generate_rows("chain", size=8), peft_config=lora()
    )


def assigned(args, values):
    for name, value in values.items():
        setattr(args, name, value)
    return args


def test_an_unset_argument_is_none_also_after_a_trainer_has_resolved_its_own_copy(tmp_path):
    args = LatentTrainingArguments(str(tmp_path), **QUIET)
    resolved = trainer_with(args).args
    assert {getattr(args, name) for name in (*PLANNED, "eval_strategy")} == {None}
    assert (resolved.latent_training, resolved.learning_rate, resolved.pmps_weight) == ("teacher_forced", 1.5e-3, 3)
    assert trainer_with(args, latent_model(latent_iterations=2)).args.pmps_weight == 0.5


@pytest.mark.slow
@pytest.mark.parametrize("given", GIVEN, ids=str)
def test_passed_assigned_copied_and_parsed_arguments_train_the_same_weights(given, tmp_path):
    passed = LatentTrainingArguments(str(tmp_path), **QUIET, **given)
    flags = [word for name, value in (QUIET | given).items() for word in (f"--{name}", str(value))]
    (expected := trainer_with(passed)).train()
    assert {name: getattr(expected.args, name) for name in given} == given
    for args in (
        assigned(LatentTrainingArguments(str(tmp_path), **QUIET), given),
        copy.deepcopy(passed),
        dataclasses.replace(passed, run_name="copy"),
        dataclasses.replace(expected.args, run_name="copy of the resolved ones"),
        parse([*flags, "--output_dir", str(tmp_path)])[-1],
    ):
        (trainer := trainer_with(args)).train()
        assert_close(trainer.model.state_dict(), expected.model.state_dict(), 0)


@pytest.mark.parametrize(
    "bad",
    [
        {"pmps_weight": -1},
        {"latent_noise": float("nan")},
        {"step_decay": 2},
        {"max_length": 0},
        {"written_chain_interval": 1},
        {"latent_training": "forced"},
        {"label_smoothing_factor": 0.1},
        {"use_muon": True, "optim": "sgd"},
    ],
    ids=str,
)
def test_a_bad_value_is_refused_by_name_whether_passed_or_assigned(bad, tmp_path):
    with pytest.raises(ValueError, match=next(iter(bad))):
        LatentTrainingArguments(str(tmp_path), **QUIET, **bad)
    with pytest.raises(ValueError, match=next(iter(bad))):
        trainer_with(assigned(LatentTrainingArguments(str(tmp_path), **QUIET), bad))


@pytest.mark.parametrize("whose", ["given", "the trainer's"])
def test_a_value_assigned_after_the_trainer_was_built_counts_or_is_refused(whose, tmp_path):
    trainer = trainer_with(given := LatentTrainingArguments(str(tmp_path), **QUIET, logging_steps=1))
    args = assigned(given if whose == "given" else trainer.args, {"max_steps": 2, "learning_rate": 0.25})
    assert trainer.train().global_step == 2 and trainer.state.log_history[0]["learning_rate"] == 0.25
    args.latent_training = "unrolled"
    with pytest.raises(ValueError, match="latent_training was assigned after"):
        trainer.train()


@pytest.mark.parametrize(("trained", "asked", "answered"), [(1, None, 8), (4, None, 16), (64, None, 32), (8, 8, 8)])
def test_held_out_rows_are_answered_in_larger_batches_unless_a_size_is_given(trained, asked, answered):
    sizes = {"per_device_train_batch_size": trained} | ({"per_device_eval_batch_size": asked} if asked else {})
    assert trainer_for(latent_model(), **sizes).args.per_device_eval_batch_size == answered
    assert LatentTrainingArguments("out", **sizes).eval_batch_size == answered
