"""Which method a run takes: a choice is said with its reason, a checkpoint keeps its own, and a conflict is refused."""

import pytest
import torch
from transformers import AutoModel

from hf_latent import LatentForCausalLM, LatentTrainer, LossTerm
from hf_latent.data.tasks import generate_rows

from ..helpers import (
    arguments,
    assert_close,
    backbone,
    latent_model,
    lora,
    scramble,
    tokenizer,
    trainer_for,
    uneven_rows,
    unrolled_trainer,
)
from .test_trainer import ChainMean

ROWS = generate_rows("chain", size=8)
NO_STEPS = [row | {"steps": []} for row in ROWS]
ONLY_UNROLLED = [
    ({}, {"distill_weight": 1.0}, "distill_weight"),
    ({}, {"codi_answer_weight": 1}, "codi_answer_weight"),
    ({}, {"codi_distill_weight": 1}, "codi_distill_weight"),
    ({}, {"sim_cot_weight": 1}, "sim_cot_weight"),
    ({}, {"coconut_weight": 1}, "coconut_weight"),
    ({}, {"skip_weight": 1}, "skip_weight"),
    ({}, {"pmps_target": "shared"}, "pmps_target"),
    ({}, {"drop_last_step": True}, "drop_last_step"),
    ({}, {"torch_compile": True}, "torch_compile"),
    ({}, {"extra_losses": {"mine": (LossTerm(), 1.0)}}, "extra_losses"),
    ({}, {"rows": NO_STEPS}, "no row has any steps"),
    ({"latent_iterations": 2}, {}, "latent_iterations"),
    ({"latent_projection": False}, {}, "latent_projection"),
    ({"pmps_options": {"direction": "both"}}, {}, "direction"),
]
ONLY_FORCED = {"tokens_per_latent": 4, "latent_noise": 0.1, "written_chain_interval": 3, "commitment_weight": 1}


class LatentSize(torch.nn.Module):
    def forward(self, states):
        return states.latent_states.square().mean(), {}


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """A folder for each method, with latent exits that are no longer new."""
    folder = tmp_path_factory.mktemp("methods")
    for method in ("teacher_forced", "unrolled"):
        trainer = trainer_for(latent_model(latent_exits=True), folder / method, latent_training=method)
        scramble(trainer.model.latent_exits, std=0.05)
        trainer.save_model()
    return folder


@pytest.mark.parametrize(("config", "options", "name"), ONLY_UNROLLED, ids=[case[2] for case in ONLY_UNROLLED])
def test_what_only_the_unrolled_loop_honours_selects_it_aloud_and_cannot_be_teacher_forced(
    config, options, name, caplog
):
    trainer = trainer_for(latent_model(**config), **options)
    assert (trainer.args.latent_training, trainer.model.config.halt_threshold) == ("unrolled", None)
    assert any("latent_training='unrolled'" in message and name in message for message in caplog.messages)
    with pytest.raises(ValueError, match=f"{name}.*set latent_training='unrolled'"):
        trainer_for(latent_model(**config), latent_training="teacher_forced", **options)


@pytest.mark.parametrize(("name", "value"), ONLY_FORCED.items())
def test_what_only_teacher_forcing_honours_selects_it_and_cannot_be_unrolled(name, value, caplog):
    assert trainer_for(latent_model(), rows=uneven_rows(4), **{name: value}).args.latent_training == "teacher_forced"
    assert f"latent_training='teacher_forced', and not 'unrolled', because of {name}" in caplog.text
    with pytest.raises(ValueError, match=f"{name} cannot go with latent_training='unrolled'"):
        unrolled_trainer(latent_model(), **{name: value})
    with pytest.raises(ValueError, match=f"no latent_training fits.*distill_weight.*{name}"):
        trainer_for(latent_model(), distill_weight=1, **{name: value})


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"rows": uneven_rows(4)}, "25.0% of the rows have no steps"),
        ({"extra_losses": {"mine": (ChainMean(), 1)}}, "'mine'"),
    ],
)
def test_what_suits_teacher_forcing_badly_gets_a_new_model_unrolled_aloud(options, reason, caplog):
    assert trainer_for(latent_model(), **options).args.latent_training == "unrolled"
    assert any("latent_training='unrolled'" in message and reason in message for message in caplog.messages)


@pytest.mark.parametrize("term", ["answer", "teacher", "step_target", "halt", "pmps", "distill", "commitment", "skip"])
def test_a_weight_of_0_selects_nothing(term):
    zero = {f"{term}_weight": 0}
    (forced := trainer_for(latent_model(), **zero)).train()
    assert forced.args.latent_training == "teacher_forced" and term not in forced.objective.weights
    assert term not in unrolled_trainer(latent_model(), **zero).objective.weights


def test_a_run_that_was_refused_leaves_the_count_of_latents_to_the_next():
    model = LatentForCausalLM.from_backbone(backbone(), tokenizer())
    with pytest.raises(ValueError, match="no latent_training fits"):
        trainer_for(model, rows=ROWS, distill_weight=1, latent_noise=0.1)
    config = trainer_for(model, rows=ROWS, latent_noise=0.1).model.config
    assert config.num_latent_steps == max(len(row["steps"]) for row in ROWS) != 6


@pytest.mark.parametrize("options", [{}, {"peft_config": lora()}, {"pmps_weight": 0}], ids=["full", "LoRA", "no PMPS"])
def test_rows_with_steps_get_readable_latents_without_a_word(options, caplog):
    trainer = trainer_for(LatentForCausalLM.from_backbone(backbone(), tokenizer()), rows=ROWS, **options)
    assert trainer.args.latent_training == "readable" and trainer.model.config.is_readable
    assert "latent_training" not in caplog.text


def test_a_count_of_latents_selects_teacher_forcing_aloud(caplog):
    assert trainer_for(latent_model(), rows=ROWS).args.latent_training == "teacher_forced"
    assert "latent_training='teacher_forced', and not 'readable', because of num_latent_steps" in caplog.text


def test_new_latent_exits_select_nothing():
    assert trainer_for(latent_model(latent_exits=True)).model.latent_exits.predicts_latents


@pytest.mark.slow
def test_an_own_optimizer_selects_nothing_and_trains_the_modules_that_the_method_adds(tmp_path):
    def weights(is_own, resume=None):
        (model := latent_model(latent_exits=True)).add_adapters(lora())
        saving = {"max_steps": 4, "save_strategy": "steps", "save_steps": 3, "warmup_steps": 0}
        args = arguments(tmp_path / f"{is_own}{bool(resume)}", **saving, optim="sgd", lr_scheduler_type="constant")
        optimizer = torch.optim.SGD(model.parameters(), args.learning_rate) if is_own else None
        schedule = optimizer and torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1)
        trainer = LatentTrainer(model, args, train_dataset=ROWS, optimizers=(optimizer, schedule))
        trainer.train(resume)
        assert trainer.args.latent_training == "teacher_forced"
        return model.state_dict()

    assert_close(own := weights(True), weights(False), 1e-6)
    assert_close(weights(True, tmp_path / "TrueFalse/checkpoint-3"), own, 0)


def test_an_own_collator_is_unrolled_aloud(caplog):
    collator = unrolled_trainer(latent_model()).data_collator
    assert LatentTrainer(latent_model(), arguments(), collator, ROWS).train().global_step == 2
    assert "latent_training='unrolled', and not 'teacher_forced', because of a data_collator" in caplog.text


@pytest.mark.parametrize("method", ["teacher_forced", "unrolled"])
@pytest.mark.parametrize(
    "options",
    [{}, {"extra_losses": {"mine": (LatentSize(), 0.1)}}, {"step_target_weight": 0}, {"rows": uneven_rows(10)}],
    ids=["defaults", "an extra loss", "a weight of 0", "rows without steps"],
)
def test_a_checkpoint_keeps_its_method_its_halting_and_its_exits(checkpoints, method, options):
    model, stored = (AutoModel.from_pretrained(checkpoints / method) for _ in range(2))
    trainer_for(model, learning_rate=0, **options).train()
    assert (model.config.latent_training, model.config.halt_threshold) == (method, stored.config.halt_threshold)
    assert_close(dict(model.latent_exits.named_parameters()), dict(stored.latent_exits.named_parameters()), 0)


@pytest.mark.parametrize(
    ("method", "options", "other"),
    [
        ("teacher_forced", {"distill_weight": 1}, "unrolled"),
        ("teacher_forced", {"rows": NO_STEPS}, "unrolled"),
        ("teacher_forced", {"extra_losses": {"mine": (ChainMean(), 1)}}, "unrolled"),
        ("unrolled", {"tokens_per_latent": 4}, "teacher_forced"),
    ],
)
def test_a_checkpoint_changes_its_method_only_when_told_to_and_says_what_is_lost(
    checkpoints, method, options, other, caplog
):
    model = AutoModel.from_pretrained(checkpoints / method)
    with pytest.raises(ValueError, match=f"set latent_training='{other}'"):
        trainer_for(model, **options).train()
    assert model.config.latent_training == method
    trainer_for(model, latent_training=other, **options).train()
    assert model.config.latent_training == other and "latent exits start afresh" in caplog.text


def test_a_resumed_run_that_began_unrolled_says_so_and_keeps_its_exits_in_its_own_optimizer(tmp_path, caplog):
    def trainer(folder, **options):
        model, args = latent_model(latent_exits=True), arguments(folder, save_strategy="steps", save_steps=1, **options)
        return LatentTrainer(model, args, train_dataset=ROWS, optimizers=(torch.optim.Adam(model.parameters()), None))

    (whole := trainer(tmp_path / "whole", latent_training="unrolled")).train()
    (resumed := trainer(tmp_path / "resumed")).train(tmp_path / "whole/checkpoint-1")
    assert "was started with latent_training='unrolled'" in caplog.text
    assert_close(resumed.model.state_dict(), whole.model.state_dict(), 0)
