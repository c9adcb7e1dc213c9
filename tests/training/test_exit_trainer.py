"""Exits for a frozen model, from prompts alone."""

import json
from contextlib import nullcontext
from itertools import groupby
from types import SimpleNamespace

import datasets
import pytest
import torch
from transformers import AutoModel, TrainerCallback, TrainingArguments

from hf_latent import ExitTrainer, ExitTrainingArguments
from hf_latent.cli import main
from hf_latent.data.tasks import generate_rows
from hf_latent.data.tiny import tiny_tokenizer
from hf_latent.model.exits.attention import AttentionMap
from hf_latent.training.drafter import own_answers

from ..helpers import (
    QUESTIONS,
    assert_close,
    backbone,
    encode,
    generate,
    latent_model,
    logits_of,
    run_outside,
    trainer_for,
    with_random_lora,
)
from .runs.test_saves import Preempt

PROMPTS = [row["prompt"] for row in generate_rows("chain", size=96)]
EXPLICIT = {"reasoning": "explicit", "tokens": 24}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


def exit_trainer(model, folder, prompts=PROMPTS, callbacks=None, **options):
    defaults = {"max_steps": 4, "max_new_tokens": 24, "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
    return ExitTrainer(model, ExitTrainingArguments(str(folder), **defaults | options), prompts, callbacks)


@pytest.mark.slow
def test_it_changes_only_maps_and_gates_whose_drafts_are_then_kept_and_no_token_changes(tmp_path):
    model = with_random_lora(latent_model(base={"initializer_range": 0.1}))
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    trains = [weight.requires_grad for weight in model.backbone.parameters()]
    off, latent = generate(model, **EXPLICIT), generate(model)
    trainer = exit_trainer(model, tmp_path / "out", max_steps=120, learning_rate=1e-2, logging_steps=12)
    trainer.train()
    trainer.save_model()
    changed = {
        name for name, weight in model.state_dict().items() if not torch.equal(weight, before.get(name, -weight))
    }
    assert {name.split(".")[0] for name in changed} == {"exit_gates", "exit_maps", "exit_vocab"}
    assert [weight.requires_grad for weight in model.backbone.parameters()] == trains
    first, *_, last = (entry["draft_accuracy"] for entry in trainer.state.log_history if "loss" in entry)
    assert last > first + 0.1
    loaded = AutoModel.from_pretrained(tmp_path / "out")
    assert (loaded.config.early_exit, loaded.config.exit_layers) == ("verified", [0])
    assert_close(logits_of(generate(loaded, **EXPLICIT)), logits_of(off), 1e-3)
    assert generate(loaded).sequences.tolist() == latent.sequences.tolist()
    depths = [generate(loaded, question, **EXPLICIT).exit_depths[0].tolist() for question in QUESTIONS]
    assert sum(row.count(1) for row in depths) > 20
    script = """from transformers import AutoModel
model = AutoModel.from_pretrained(sys.argv[1], trust_remote_code=True)
options = dict(max_new_tokens=24, eos_token_id=None, reasoning="explicit", return_dict_in_generate=True)
output = model.generate(**model.tokenizer(sys.argv[2], return_tensors="pt"), **options)
print(json.dumps(output.exit_depths.tolist()))"""
    assert run_outside(script, tmp_path / "out", QUESTIONS[0], cwd=tmp_path) == depths[:1]


def test_the_answers_are_the_models_own_and_are_written_once_for_each_model(tmp_path, monkeypatch):
    model, written, write = latent_model(), [], own_answers._write
    monkeypatch.setattr(own_answers, "_write", lambda *args: written.append(1) or write(*args))
    model.generation_config.eos_token_id = int(generate(model, QUESTIONS[0], **EXPLICIT).sequences[0, -20])
    prompts = [encode(model, question).input_ids[0].tolist() for question in QUESTIONS]
    rows = own_answers.own_answers(model, prompts, tmp_path, 2, 12)
    assert sorted(row["prompt_ids"].tolist() for row in rows) == sorted(prompts)
    for row in rows:
        options = {
            "reasoning": "explicit",
            "max_new_tokens": 12,
            "return_dict_in_generate": True,
            "output_logits": True,
        }
        alone = model.generate(row["prompt_ids"][None], **options)
        assert torch.cat([row["prompt_ids"], row["top_ids"][:, 0]]).tolist() == alone.sequences[0].tolist()
        assert_close(row["top_logprobs"], logits_of(alone)[0].log_softmax(-1).topk(8).values, 1e-3)
    assert len({len(row["top_ids"]) for row in rows}) > 1
    own_answers.own_answers(model, prompts, tmp_path, 2, 12)
    assert len(written) == 2
    own_answers.own_answers(with_random_lora(model), prompts, tmp_path, 2, 12)
    assert len(written) == 4


def test_a_resumed_run_equals_one_that_was_not_stopped(tmp_path):
    class Stop(TrainerCallback):
        def on_save(self, args, state, control, **kwargs):
            control.should_training_stop = True

    whole, resumed, saving = latent_model(), latent_model(), {"save_strategy": "steps", "save_steps": 2}
    exit_trainer(whole, tmp_path / "whole", PROMPTS[:32]).train()
    exit_trainer(latent_model(), tmp_path / "out", PROMPTS[:32], [Stop()], **saving).train()
    with pytest.raises(FileExistsError, match="already holds a run"):
        exit_trainer(latent_model(), tmp_path / "out", PROMPTS[:32]).train()
    exit_trainer(resumed, tmp_path / "out", PROMPTS[:32], **saving).train(True)
    assert_close(resumed.exit_maps.state_dict(), whole.exit_maps.state_dict(), 1e-6)


def test_the_command_takes_bare_questions_and_its_checkpoint_calibrates_and_trains_further(tmp_path):
    (tmp_path / "rows.txt").write_text("\n".join(PROMPTS[:8]))
    out, rows = str(tmp_path / "out"), str(tmp_path / "rows.txt")
    flags = f"--model_name_or_path tiny --dataset_name {rows} --output_dir {out} --max_new_tokens 4 --use_cpu"
    assert main(["train-exits", *flags.split(), "--max_steps", "1"]) == 0
    assert json.loads((tmp_path / "out/results.json").read_text())["data"]["name"] == "rows.txt"
    assert main(["calibrate", out, rows, "--max_new_tokens", "2"]) == 0
    model = AutoModel.from_pretrained(out, num_latent_steps=2)
    assert "gate" not in trainer_for(model).objective.weights
    with pytest.raises(ValueError, match="train linear maps"):
        trainer_for(model, exit_weight=1)
    assert AutoModel.from_pretrained(out, exit_map="linear").exit_maps["0"].weight.count_nonzero() == 0


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ({"family": "lfm2"}, {}, "lfm2 has no exits"),
        ({"latent_exits": True}, {"exit_layers": [1]}, "its tokens must too"),
        ({}, {"exit_layers": [3]}, "the last cannot be an exit"),
        ({}, {"max_new_tokens": 128}, "the model's limit is 128"),
        ({}, {"prompts": ["4"]}, "at least 2 prompts"),
    ],
)
def test_a_run_that_could_not_work_is_refused_and_leaves_the_model_as_it_was(config, options, message, tmp_path):
    model = latent_model(**config)
    before = model.config.to_dict()
    with pytest.raises(ValueError, match=message):
        exit_trainer(model, tmp_path, **options)
    assert model.config.to_dict() == before


def test_it_has_the_guards_of_the_latent_trainer(tmp_path):
    with pytest.raises(ValueError, match="label_smoothing_factor is not supported"):
        exit_trainer(latent_model(), tmp_path, label_smoothing_factor=0.1)
    with pytest.raises(TypeError, match="must be a ExitTrainingArguments"):
        ExitTrainer(latent_model(), TrainingArguments(tmp_path, use_cpu=True), PROMPTS)
    small = {"prompts": PROMPTS[:4], "max_new_tokens": 2}
    (parallel := exit_trainer(latent_model(), tmp_path / "parallel", **small)).args._n_gpu = 2
    with pytest.raises(ValueError, match="DataParallel"):
        parallel.train()
    (broken := exit_trainer(latent_model(), tmp_path / "broken", **small)).model.exit_maps["0"].up.bias.data /= 0
    with pytest.raises(FloatingPointError, match="loss/draft is not finite at update 1"):
        broken.train()
    with pytest.raises(SystemExit, match="143"):
        exit_trainer(
            latent_model(),
            tmp_path / "stopped",
            callbacks=[Preempt()],
            gradient_accumulation_steps=2,
            per_device_train_batch_size=1,
            **small,
        ).train()
    assert [path.name for path in (tmp_path / "stopped").iterdir()] == ["checkpoint-2"]


@pytest.mark.parametrize("settings", [{"repetition_penalty": 1.5}, {"do_sample": True, "temperature": 0.6, "top_k": 9}])
def test_a_plain_model_keeps_its_generation_settings(settings, tmp_path):
    plain = backbone()
    plain.generation_config.update(**settings)
    plain.save_pretrained(tmp_path / "base"), tiny_tokenizer().save_pretrained(tmp_path / "base")
    trainer = exit_trainer(str(tmp_path / "base"), tmp_path / "out", PROMPTS[:4], max_steps=1)
    trainer.train(), trainer.save_model()
    fast = AutoModel.from_pretrained(tmp_path / "out")
    assert {name: getattr(fast.generation_config, name) for name in settings} == settings
    greedy = {**encode(fast, QUESTIONS[:1]), "max_new_tokens": 20, "do_sample": False}
    assert fast.generate(**greedy).tolist() == plain.generate(**greedy).tolist()


def test_updates_do_not_switch_the_backbone_to_its_kernels_for_inference(tmp_path, monkeypatch):
    model, modes = latent_model(), []
    stock = model.backbone.train
    monkeypatch.setattr(model.backbone, "train", lambda mode=True: modes.append(mode) or stock(mode))
    exit_trainer(model, tmp_path / "out", PROMPTS[:4], max_steps=6).train()
    assert [mode for mode, _ in groupby(modes)] == [False, True, False]


def test_a_map_builds_nothing_of_the_prompts_length_squared():
    with torch.no_grad(), torch.profiler.profile(profile_memory=True) as profile:
        AttentionMap(32)(torch.zeros(1, 4000, 32))
    assert max(event.cpu_memory_usage for event in profile.events()) < 4000**2


def test_each_rank_gets_the_answers_that_another_node_wrote(tmp_path, monkeypatch):
    model, shares = latent_model(), []
    prompts = model.tokenizer(QUESTIONS).input_ids
    expected = own_answers.own_answers(model, prompts, tmp_path / "alone", 1, 3)
    monkeypatch.setattr(own_answers, "gather_object", lambda share: shares.extend(share) or shares)
    for rank, outcome in enumerate((pytest.raises(KeyError), nullcontext())):
        ranks = SimpleNamespace(process_index=rank, num_processes=2, is_main_process=False)
        monkeypatch.setattr(own_answers, "PartialState", lambda ranks=ranks: ranks)
        with outcome:
            found = own_answers.own_answers(model, prompts, tmp_path / f"node{rank}", 1, 3)
    assert_close(found, expected, 0)
    assert len(list((tmp_path / "node1").iterdir())) == 2
