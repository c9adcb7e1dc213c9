import json

import pytest
import torch
from datasets import Dataset
from safetensors.torch import load_file
from torch import nn
from transformers import TrainerCallback, TrainingArguments

from hf_latent import LatentForCausalLM, LatentTrainer
from hf_latent.data.tasks import generate_rows
from hf_latent.data.tiny import tiny_backbone
from hf_latent.evaluation import predict

from ..helpers import (
    arguments,
    assert_close,
    backbone,
    generate,
    latent_model,
    logits_of,
    lora,
    loss_and_gradients,
    tokenizer,
    trainer_for,
    uneven_rows,
    unrolled_trainer,
)


class ChainMean(nn.Module):
    """An outside loss: the last latent should predict the chain's mean state."""

    def __init__(self):
        super().__init__()
        self.probe = nn.Linear(32, 32)

    def forward(self, states):
        mask = states.chain_mask[..., None]
        target = (states.chain_states * mask).sum(1) / mask.sum(1).clamp(min=1)
        loss = nn.functional.mse_loss(self.probe(states.latent_states[:, -1]), target.detach())
        return loss, {"progress": states.progress}


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


def loss_names(trainer):
    return {name.removeprefix("loss/") for name in trainer.state.log_history[0] if name.startswith("loss/")}


def test_terms_and_statistics_are_logged_and_add_up_to_the_loss():
    trainer = unrolled_trainer(latent_model(), max_steps=4, gradient_accumulation_steps=2, exit_weight=0.3)
    trainer.train()
    entry = trainer.state.log_history[1]
    assert loss_names(trainer) == {
        "answer",
        "teacher",
        "distill",
        "pmps",
        "step_target",
        "gate",
        "exit",
        "halt",
    }
    assert entry["loss"] == pytest.approx(
        sum(w * entry[f"loss/{name}"] for name, w in trainer.objective.weights.items()), abs=1e-3
    )
    assert entry["loss/pmps"] == pytest.approx(entry["pmps/pmps_loss_c2l"]) and "pmps/match_order_correlation" in entry
    assert logged(trainer, "pmps/position_bias") == [50, 37.5, 25, 12.5]


def test_accumulation_in_the_real_loop_ends_on_the_same_weights():
    def weights(size):
        model = latent_model()
        options = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 8 // size}
        trainer_for(model, pmps_weight=0, optim="sgd", max_grad_norm=0, **options).train()
        return model.state_dict()

    assert_close(weights(2), weights(8), 1e-5)


@pytest.mark.parametrize("options", [{"peft_config": lora()}, {"use_muon": True}, {"activation_checkpointing": True}])
@pytest.mark.parametrize("family", ["gpt_neox", "mixtral"])
def test_a_resumed_run_with_an_outside_loss_ends_on_the_same_weights(tmp_path, family, options):
    def run(folder, resume=None):
        model, mine = latent_model(family, base={"attention_dropout": 0.1}), ChainMean()
        start = mine.probe.weight.clone()
        trainer = trainer_for(
            model,
            tmp_path / folder,
            extra_losses={"mine": (mine, 2.0)},
            max_steps=5,
            save_strategy="steps",
            save_steps=3,
            **options,
        )
        trainer.train(resume)
        assert not torch.equal(mine.probe.weight, start) and logged(trainer, "mine/progress")[-1] == pytest.approx(0.8)
        return model.state_dict()

    whole = run("whole")
    assert_close(run("resumed", str(tmp_path / "whole/checkpoint-3")), whole, 0)
    assert not any("probe" in name for name in load_file(tmp_path / "whole/checkpoint-3/model.safetensors"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "weights", "terms", "reasoning"),
    [
        ({"num_latent_steps": 0}, {"teacher_weight": 0}, {"answer"}, "latent"),
        ({"num_latent_steps": 0}, {}, {"answer", "teacher"}, "explicit"),
        (
            {},
            {"answer_weight": 0, "distill_weight": 0, "pmps_weight": 0, "step_target_weight": 0},
            {"teacher"},
            "explicit",
        ),
        ({}, {"pmps_weight": 0, "step_target_weight": 0}, {"answer", "teacher", "distill"}, "latent"),
    ],
    ids=["answer only", "explicit", "warm-up on written chains", "CODI"],
)
def test_the_baselines_are_settings_and_learn_their_rows(config, weights, terms, reasoning):
    model, rows = latent_model(**config), generate_rows("chain", size=2)
    trainer = unrolled_trainer(
        model, rows=rows, eval_rows=rows, max_steps=40, gate_weight=0, decisiveness_weight=0, **weights
    )
    trainer.train()
    assert loss_names(trainer) == terms and model.config.reasoning == reasoning
    assert trainer.evaluate()["eval_accuracy"] == 1
    assert (rows[0]["steps"][-1] in predict(model, rows)[0].text) == (reasoning == "explicit")
    trained = {name.split(".")[0] for name, weight in model.named_parameters() if weight.requires_grad}
    assert trained == {"backbone"} | ({"thinker"} if "distill" in terms else set())


def test_a_plain_model_trains_its_answer_and_exits_on_prompts_and_completions():
    model = latent_model(num_latent_steps=0)
    trainer = trainer_for(model, rows=[{"prompt": "3 + 5 ?", "completion": "1 2 3"}], exit_weight=1)
    ids = torch.tensor([[*model.tokenizer("3 + 5 ? 1 2 3").input_ids, 1]])
    expected = model(ids, labels=ids.masked_fill(torch.arange(9) < 5, -100)).loss.item()
    logs, _ = loss_and_gradients(trainer)
    assert logs["loss/answer"] == pytest.approx(expected, abs=1e-4) and logs["loss/exit"] > 0
    assert model.config.cue is None


@pytest.mark.slow
@pytest.mark.parametrize("iterations", [None, 2])
def test_a_tiny_model_learns_a_task_through_its_latents(iterations):
    train, test = (
        [row for row in generate_rows("chain3", *split) if len(row["steps"]) == 2]
        for split in (("train", 20_000), ("test", 400))
    )
    torch.manual_seed(0)
    tiny = tiny_backbone(hidden_size=64, intermediate_size=128)
    model = LatentForCausalLM.from_backbone(*tiny, num_latent_steps=3, latent_iterations=iterations, cue="=>")
    fast = {
        "use_muon": True,
        "teacher_weight": 0,
        "distill_weight": 0,
        "pmps_weight": 0,
        "halt_weight": 0,
        "step_decay": 0.3,
    }
    trainer_for(
        model,
        rows=train,
        max_steps=800,
        per_device_train_batch_size=64,
        logging_steps=100,
        exit_sample_size=1,
        latent_training="unrolled",
        **fast,
    ).train()

    def accuracy(**options):
        return sum(
            p.answer == row["completion"] for p, row in zip(predict(model, test, 200, **options), test, strict=True)
        ) / len(test)

    assert accuracy() > 0.9
    assert accuracy(latent_hook=lambda step, z: z.roll(1, 0)) < 0.4


def test_evaluate_reports_the_answer_loss_and_a_capped_accuracy():
    rows = uneven_rows(7)
    trainer = trainer_for(
        latent_model(), rows=rows, eval_rows=rows, per_device_eval_batch_size=3, eval_generation_rows=4
    )
    metrics = trainer.evaluate()
    assert metrics["eval_loss"] == pytest.approx(loss_and_gradients(trainer)[0]["loss/answer"], abs=1e-4)
    assert metrics["eval_generated_rows"] == 4 and metrics["eval_accuracy"] == 0
    trainer.args.eval_generation_rows = 0
    assert {"eval_a_loss", "eval_b_loss"} == {
        name for name in trainer.evaluate({"a": rows, "b": rows[:1]}) if name.endswith(("loss", "accuracy"))
    }


@pytest.mark.slow
@pytest.mark.parametrize("metric", ["loss", "accuracy"])
def test_the_best_model_is_loaded_at_the_end(tmp_path, metric):
    class Ruin(TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            if state.global_step == 40:
                nn.init.normal_(model.backbone.lm_head.weight)

    rows = generate_rows("chain", size=2)
    steps = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 20, "save_steps": 20, "max_steps": 40}
    trainer = trainer_for(
        latent_model(),
        tmp_path,
        rows,
        eval_rows=rows,
        load_best_model_at_end=True,
        metric_for_best_model=metric,
        **steps,
    )
    trainer.add_callback(Ruin())
    trainer.train()
    trainer.save_model()
    best, last = logged(trainer, f"eval_{metric}")
    assert trainer.evaluate()[f"eval_{metric}"] == pytest.approx(best) != last
    assert json.loads((tmp_path / "results.json").read_text())["metrics"][f"eval_{metric}"] == best


def test_a_list_a_dataset_and_a_stream_train_alike():
    def weights(rows):
        model = latent_model()
        trainer_for(model, rows=rows, train_sampling_strategy="sequential").train()
        return model.state_dict()

    dataset, expected = Dataset.from_list(uneven_rows()), weights(uneven_rows())
    assert_close(weights(dataset), expected, 0)
    assert_close(weights(dataset.to_iterable_dataset()), expected, 0)


def test_rows_can_be_grouped_by_length():
    trainer = trainer_for(
        latent_model(), rows=generate_rows("chain", size=400), train_sampling_strategy="group_by_length"
    )
    masks = [batch["teacher_mask"] for batch in trainer.get_train_dataloader()]
    assert sum(mask.sum() for mask in masks) / sum(mask.numel() for mask in masks) > 0.9


@pytest.mark.slow
def test_a_named_model_and_its_checkpoint_can_be_trained(tmp_path):
    backbone().save_pretrained(tmp_path / "base")
    tokenizer().save_pretrained(tmp_path / "base")
    first = trainer_for(str(tmp_path / "base"), tmp_path / "first", peft_config=lora())
    first.train()
    first.save_model()
    second = trainer_for(str(tmp_path / "first"))
    assert_close(logits_of(generate(second.model)), logits_of(generate(first.model)), 0)
    second.train()
    before, after = first.model.state_dict(), second.model.state_dict()
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert {"lora_" in name for name in changed if name.startswith("backbone")} == {True}
    assert "codec.head.weight" in changed
    with pytest.raises(ValueError, match="already has adapters"):
        trainer_for(str(tmp_path / "first"), peft_config=lora(r=2))


@pytest.mark.slow
@pytest.mark.parametrize("autocast", [False, True])
def test_a_bf16_base_trains_fp32_adapters_and_gates(tmp_path, autocast):
    model = LatentForCausalLM.from_backbone(backbone().bfloat16(), tokenizer(), num_latent_steps=2)
    trainer = trainer_for(
        model, tmp_path, peft_config=lora(), bf16=autocast, learning_rate=1e-3, eval_rows=uneven_rows()
    )
    trainer.train()
    trainer.evaluate()
    trainer.save_model()
    loaded = LatentForCausalLM.from_pretrained(tmp_path)
    assert {weight.dtype for weight in model.parameters() if weight.requires_grad} == {torch.float32}
    assert loaded.backbone.lm_head.weight.dtype == torch.bfloat16 and loaded.exit_gates[0].gate_proj.bias != -2
    assert_close(loaded.stored_weights(), model.stored_weights(), 0)


def test_training_voids_a_calibration():
    model = latent_model(early_exit="skip", halt_threshold=0.8, calibration={"tolerance": 0.05})
    trainer_for(model).train()
    assert (model.config.early_exit, model.config.halt_threshold, model.config.calibration) == ("off", 0.5, None)


def test_what_the_trainer_cannot_use_is_refused_with_the_remedy(tmp_path):
    with pytest.raises(TypeError, match="LatentTrainingArguments"):
        LatentTrainer(latent_model(), TrainingArguments(tmp_path))
    with pytest.raises(ValueError, match="processing_class"):
        trainer_for(LatentForCausalLM.from_backbone(backbone()))
    trainer = trainer_for(latent_model())
    trainer.args._n_gpu = 2
    with pytest.raises(ValueError, match="DataParallel.*accelerate launch"):
        trainer.train()


def test_the_trainer_fills_in_the_cue_from_its_tokenizer():
    model = LatentForCausalLM.from_backbone(backbone())
    LatentTrainer(model, arguments(), train_dataset=uneven_rows(), processing_class=tokenizer())
    assert tokenizer().decode(model.config.cue_ids).strip() == "The answer is:"


def test_a_bf16_model_that_was_trained_whole_reloads_with_its_small_updates(tmp_path):
    backbone().bfloat16().save_pretrained(tmp_path / "base")
    model = LatentForCausalLM.from_backbone(tmp_path / "base", tokenizer(), dtype="bfloat16")
    trainer = trainer_for(model, tmp_path / "out", learning_rate=2e-5)
    trainer.train()
    trainer.save_model()
    assert_close(LatentForCausalLM.from_pretrained(tmp_path / "out").stored_weights(), model.stored_weights(), 0)


def test_an_optimizer_that_was_built_before_the_adapters_is_refused():
    model = latent_model()
    with pytest.raises(ValueError, match="optimizer lacks .*lora_A"):
        LatentTrainer(
            model,
            arguments(),
            None,
            uneven_rows(),
            peft_config=lora(),
            optimizers=(torch.optim.SGD(model.parameters()), None),
        )


def test_a_plain_checkpoint_can_be_given_latents_another_cue_and_other_exits(tmp_path):
    plain = latent_model(num_latent_steps=0, cue="So")
    plain.save_pretrained(tmp_path)
    model = LatentForCausalLM.from_pretrained(tmp_path, num_latent_steps=2, cue="=>", exit_layers=[1])
    assert model.tokenizer.decode(model.config.cue_ids).strip() == "=>" and list(model.exit_maps) == ["1"]
    assert_close(model.backbone.state_dict(), plain.backbone.state_dict(), 0)
    trainer_for(model, neftune_noise_alpha=5).train()
    assert generate(model).latent_counts.tolist() == [2] * 4


def test_resuming_the_small_form_on_another_base_is_refused(tmp_path):
    def trainer_on(seed):
        backbone(seed=seed).save_pretrained(tmp_path / "base")
        model = LatentForCausalLM.from_backbone(tmp_path / "base", tokenizer())
        model.base_is_on_hub = True
        return trainer_for(model, tmp_path / "out", peft_config=lora(), save_strategy="steps", save_steps=1)

    trainer_on(0).train()
    with pytest.raises(ValueError, match="base_fingerprint"):
        trainer_on(1).train(resume_from_checkpoint=True)


def test_chats_are_refused_by_a_model_that_takes_bare_questions():
    chat = {"messages": [{"role": "user", "content": "4"}, {"role": "assistant", "content": "2"}]}
    with pytest.raises(ValueError, match="prompt_format='chat'"):
        trainer_for(latent_model(prompt_format="text"), rows=[chat])
