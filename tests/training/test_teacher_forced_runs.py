"""How a teacher-forced run fits its latents to the rows, what it resumes, and what the trained model can do."""

import json
from statistics import fmean

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModel, BitsAndBytesConfig

from hf_latent import LatentForCausalLM
from hf_latent.cli import main
from hf_latent.data.tasks import generate_rows
from hf_latent.data.tiny import tiny_backbone
from hf_latent.evaluation import calibrate, calibrate_auto, predict, predict_controls
from hf_latent.evaluation.inspection import inspect

from ..helpers import assert_close, backbone, latent_model, lora, tokenizer, trainer_for, uneven_rows

ROWS = generate_rows("chain", size=16)


def new_model():
    return LatentForCausalLM.from_backbone(backbone(), tokenizer())


def forced_trainer(model, *args, **options):
    return trainer_for(model, *args, latent_training="teacher_forced", **options)


def test_there_is_a_latent_for_each_step_of_the_longest_chain():
    rows = [*generate_rows("chain3", size=60), {"prompt": "1 ?", "steps": ["1"] * 30, "completion": "1"}]
    trainer = forced_trainer(new_model(), rows=rows)
    config = trainer.model.config
    assert (config.latent_training, config.num_latent_steps, config.halt_threshold) == ("teacher_forced", 30, 0.5)
    assert {"pmps", "teacher", "halt", "gate"} <= trainer.objective.weights.keys()


def test_a_chain_without_step_boundaries_gets_several_latents():
    trainer = forced_trainer(new_model(), rows=[{"prompt": "1 ?", "steps": ["1 + 2 = 3 " * 8], "completion": "1"}])
    (step,) = trainer.train_dataset[0]["step_ids"]
    assert (trainer.args.tokens_per_latent, trainer.model.config.num_latent_steps) == (8, -(-len(step) // 8))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tokens_per_latent": 0}, "1 or more"),
        ({"next_latent_weight": 0}, "must be more"),
    ],
)
def test_a_bad_setting_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        trainer_for(latent_model(), **{"rows": ROWS} | options)


def test_shared_latents_and_rows_without_steps_are_reported(caplog):
    trainer_for(latent_model(), rows=uneven_rows())
    assert "need more than num_latent_steps=3" in caplog.text and "8.3% of the rows have no steps" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("way", ["teacher_forced", "unrolled"])
def test_a_run_resumes_exactly_and_in_the_way_that_it_began(way, tmp_path):
    options = {"rows": ROWS, "peft_config": lora(), "max_steps": 6, "save_strategy": "steps", "save_steps": 3}
    options |= {"gradient_accumulation_steps": 2}
    begun = {"latent_training": way} if way == "unrolled" else {"written_chain_interval": 3, "latent_noise": 0.1}
    whole = trainer_for(new_model(), tmp_path / "whole", **begun, **options)
    whole.train()
    checkpoint = tmp_path / "whole/checkpoint-3"
    if way == "unrolled":
        # As a release without teacher forcing wrote them.
        new = ("latent_training", "tokens_per_latent", "trained_halt_threshold", "scales_states")
        new += ("distill_weight", "step_target_weight", "halt_weight", "drop_last_step", "next_latent_weight")
        new += ("commitment_weight", "latent_noise", "written_chain_interval")
        for path in (checkpoint / "chosen_settings.json", checkpoint / "config.json"):
            path.write_text(json.dumps({k: v for k, v in json.loads(path.read_text()).items() if k not in new}))
    # Those releases ignored teacher forcing's arguments in an unrolled run.
    ignored = {"written_chain_interval": 3} if way == "unrolled" else {}
    resumed = trainer_for(new_model(), tmp_path / "resumed", **options, **ignored)
    resumed.train(str(checkpoint))
    assert resumed.model.config.to_dict() == whole.model.config.to_dict()
    assert_close(resumed.model.state_dict(), whole.model.state_dict(), 1e-6)
    other = {"latent_training": "teacher_forced"} if way == "unrolled" else {"tokens_per_latent": 2}
    with pytest.raises(ValueError, match="resume with the settings"):
        trainer_for(new_model(), tmp_path / "other", **options, **other).train(str(checkpoint))


def test_one_update_in_a_few_trains_the_written_chain_unless_that_is_turned_off():
    def written(**options):
        (trainer := trainer_for(latent_model(), rows=ROWS, max_steps=6, written_chain_interval=3, **options)).train()
        return [entry["step"] for entry in trainer.state.log_history if "loss/teacher" in entry]

    assert (written(), written(teacher_weight=0)) == ([2, 5], [])


def test_a_4_bit_base_is_teacher_forced(tmp_path):
    backbone(hidden_size=64, intermediate_size=128).save_pretrained(tmp_path)
    quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = LatentForCausalLM.from_backbone(tmp_path, tokenizer(), quantization_config=quantization, device_map="cpu")
    trainer = forced_trainer(model, rows=ROWS[:4], peft_config=lora(), max_steps=8)
    trainer.train()
    first, last = trainer.state.log_history[0], trainer.state.log_history[7]
    assert all(last[name] < first[name] for name in ("loss/answer", "loss/next_latent", "loss/step_target"))


def test_the_preview_shows_each_latents_tokens_and_the_whole_chain(tmp_path, capsys):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "3 ?", "steps": ["1 2 3", "4"], "completion": "4"}))
    assert not main(["data", str(tmp_path / "rows.jsonl"), "--model_name_or_path", "tiny", "--tokens_per_latent", "2"])
    shown = " ".join(capsys.readouterr().out.split())
    assert "1 2 | 3 | 4" in shown and "will use 3 latents" in shown and "leaves out" not in shown


def counting_rows():
    """Start at a digit and add 1, as often as the question has signs. The tiny model learns all of them in seconds."""
    return [
        {
            "prompt": f"{start}{' +' * count} ?",
            "steps": [f"= {(start + step) % 7}" for step in range(1, count + 1)],
            "completion": str((start + count) % 7),
        }
        for start in range(7)
        for count in range(1, 5)
    ]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    torch.manual_seed(0)
    model = LatentForCausalLM.from_backbone(*tiny_backbone(), cue="=>")
    settings = {"max_steps": 300, "per_device_train_batch_size": 28, "use_muon": True, "learning_rate": 5e-3}
    trainer = trainer_for(model, folder, counting_rows() * 20, written_chain_interval=3, logging_steps=300, **settings)
    trainer.train()
    trainer.save_model()
    assert trainer.evaluate(counting_rows())["eval_accuracy"] == 1
    return folder


def accuracy(predictions):
    return fmean(one.answer == row["completion"] for one, row in zip(predictions, counting_rows(), strict=True))


@pytest.mark.slow
def test_the_published_model_answers_with_a_latent_for_each_step_and_has_no_step_encoder(trained):
    model, rows = AutoModel.from_pretrained(trained), counting_rows()
    assert not [name for name in load_file(trained / "model.safetensors") if "encoder" in name]
    predictions = predict(model, rows)
    assert accuracy(predictions) == 1 and [one.latents for one in predictions] == [len(row["steps"]) for row in rows]
    others = predict_controls(model, rows, max_new_tokens=2)["other_latents"]
    assert accuracy(others) < 0.3 and [one.latents for one in others] == [one.latents for one in predictions]


@pytest.mark.slow
def test_it_writes_its_whole_chain_and_auto_does_so_only_where_the_latents_run_out(trained):
    model, rows = AutoModel.from_pretrained(trained), counting_rows()
    chains = predict(model, rows, reasoning="explicit")
    assert [one.text.split() for one in chains] == [
        [*" ".join(r["steps"]).split(), "=>", r["completion"]] for r in rows
    ]
    predictions = predict(model, rows, reasoning="auto", num_latent_steps=2)
    assert accuracy(predictions) == 1
    assert [one.used_chain for one in predictions] == [len(row["steps"]) > 2 for row in rows]


@pytest.mark.slow
@pytest.mark.parametrize("how", [calibrate, calibrate_auto])
def test_a_calibration_keeps_the_trained_halting_and_so_does_forgetting_it(how, trained):
    model = AutoModel.from_pretrained(trained)
    how(model, counting_rows(), tolerance=0.2, confidence=0.9).apply(model.config)
    assert model.config.halt_threshold == 0.5 and accuracy(predict(model, counting_rows())) == 1
    model.config.forget_calibration()
    assert model.config.halt_threshold == 0.5


@pytest.mark.slow
def test_inspect_shows_the_step_that_each_latent_stands_for(trained):
    (question,) = inspect(AutoModel.from_pretrained(trained), [counting_rows()[2]]).questions
    assert [{text.strip() for text, _ in top[:2]} for top in question.latents] == [{"=", digit} for digit in "123"]
    assert not question.match


@pytest.mark.slow
def test_generate_and_score_return_the_latents_that_were_fed(trained):
    model, fed = AutoModel.from_pretrained(trained), {}
    inputs = model.tokenizer(["0 + ?", "2 + + + ?"], padding=True, return_tensors="pt")
    output = model.generate(**inputs, return_dict_in_generate=True, latent_hook=fed.__setitem__)
    assert output.latents.shape == (2, 4, 96) and output.latents.any(-1).sum(1).tolist() == [1, 3]
    assert_close(output.latents[1, :3], torch.stack([latent[1] for latent in fed.values()]))
    assert_close(model.score(inputs.input_ids, output.sequences[:, -2:], inputs.attention_mask).latents, output.latents)
    assert model.generate(**inputs, return_dict_in_generate=True, reasoning="explicit").latents.shape == (2, 0, 96)
