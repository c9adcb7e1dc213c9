"""What users of the stock `Trainer` expect either works, or is refused by name."""

import dataclasses
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from transformers import Trainer, TrainingArguments

from hf_latent.data.tasks import generate_rows
from hf_latent.evaluation import predict
from hf_latent.training.arguments import UNSUPPORTED

from ...helpers import arguments, assert_close, latent_model, trainer_for, uneven_rows, with_random_lora

# A tripwire for new fields, and no proof that these work: each was read, and found to be handled by Trainer's own code
# or to concern logits, of which evaluation gathers none.
REVIEWED = """
output_dir per_device_train_batch_size num_train_epochs max_steps learning_rate lr_scheduler_type lr_scheduler_kwargs
warmup_steps optim optim_args weight_decay adam_beta1 adam_beta2 adam_epsilon optim_target_modules
gradient_accumulation_steps max_grad_norm bf16 fp16 tf32 activation_checkpointing gradient_checkpointing use_cache
neftune_noise_alpha torch_empty_cache_steps auto_find_batch_size logging_strategy logging_steps logging_first_step
log_on_each_node logging_nan_inf_filter include_num_input_tokens_seen log_level log_level_replica disable_tqdm report_to
run_name project trackio_space_id trackio_bucket_id trackio_static_space_id eval_strategy eval_steps eval_delay
per_device_eval_batch_size prediction_loss_only eval_on_start eval_do_concat_batches eval_use_gather_object
eval_accumulation_steps save_only_model save_strategy save_steps save_on_each_node save_total_limit
enable_jit_checkpoint push_to_hub hub_token hub_private_repo hub_model_id hub_strategy hub_always_push hub_revision
load_best_model_at_end metric_for_best_model greater_is_better ignore_data_skip restore_callback_states_from_checkpoint
full_determinism seed data_seed use_cpu accelerator_config dataloader_drop_last dataloader_num_workers
dataloader_pin_memory dataloader_persistent_workers dataloader_prefetch_factor dataloader_multiprocessing_context
dataloader_in_order remove_unused_columns label_names ddp_find_unused_parameters ddp_bucket_cap_mb
ddp_broadcast_buffers ddp_backend ddp_timeout fsdp fsdp_config skip_memory_metrics do_train do_eval do_predict
resume_from_checkpoint local_rank train_sampling_strategy ddp_static_graph torch_compile torch_compile_backend
torch_compile_mode
"""
PARTLY_REFUSED = {
    "include_for_metrics": ["loss"],
    "activation_checkpointing_kwargs": {"every_n_layers": 2},
    "gradient_checkpointing_kwargs": {"use_reentrant": True},
    "length_column_name": "size",
}


def test_training_arguments_has_no_new_field_and_the_manual_names_each_refused_one():
    known = {*REVIEWED.split(), *UNSUPPORTED, *PARTLY_REFUSED, "average_tokens_across_devices"}
    assert {field.name for field in dataclasses.fields(TrainingArguments) if field.init} == known
    manual = (Path(__file__).parents[3] / "docs/training.md").read_text()
    assert [name for name in (*UNSUPPORTED, *PARTLY_REFUSED) if f"`{name}" not in manual] == []


@pytest.mark.parametrize(("name", "value"), (dict.fromkeys(UNSUPPORTED, True) | PARTLY_REFUSED).items())
def test_an_option_that_would_do_nothing_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=name.replace("gradient_", "")):
        arguments(**{name: value})


def test_the_rarer_options_that_work_run_together(tmp_path):
    options = {
        "activation_checkpointing": True,
        "activation_checkpointing_kwargs": {"use_reentrant": False},
        "auto_find_batch_size": True,
        "eval_on_start": True,
        "eval_strategy": "epoch",
        "prediction_loss_only": True,
        "eval_accumulation_steps": 1,
        "torch_empty_cache_steps": 1,
        "save_only_model": True,
        "save_strategy": "best",
        "metric_for_best_model": "loss",
        "label_names": ["labels"],
        "skip_memory_metrics": False,
        "dataloader_num_workers": 1,
        "train_sampling_strategy": "batch_rebalance",
    }
    trainer = trainer_for(latent_model(), tmp_path, eval_rows=uneven_rows(), **options)
    trainer.train()
    assert trainer.state.best_model_checkpoint == str(tmp_path / "checkpoint-2")
    assert "eval_loss" in trainer.state.log_history[0] and "eval_accuracy" not in trainer.state.log_history[0]


def test_the_tokens_seen_are_counted():
    rows = [{"prompt": "3 + 5 ?", "completion": "1"}, {"prompt": "4", "completion": "1 2"}]
    options = {"rows": rows, "max_steps": 1, "teacher_weight": 0}
    seen = {}
    for kind in ("non_padding", "all"):
        trainer = trainer_for(latent_model(num_latent_steps=0), include_num_input_tokens_seen=kind, **options)
        trainer.train()
        seen[kind] = trainer.state.num_input_tokens_seen
    assert seen == {"non_padding": (5 + 1) + (2 + 2), "all": 2 * (5 + 1)}


@pytest.mark.slow
def test_predict_answers_each_row_in_order_and_metrics_can_see_the_prompts():
    rows = generate_rows("chain", size=5)
    trainer = trainer_for(latent_model(), per_device_eval_batch_size=2, include_for_metrics=["inputs"])
    trainer.compute_metrics = lambda result: {"prompts": result.inputs}
    expected = [one.answer for one in predict(trainer.model, rows)]
    output, bare = trainer.predict(rows), trainer.predict([row["prompt"] for row in rows])
    assert output.predictions == bare.predictions == expected and len(set(expected)) > 1
    assert (output.label_ids, bare.label_ids) == ([row["completion"] for row in rows], None)
    assert output.metrics["test_prompts"] == [row["prompt"] for row in rows]
    assert output.metrics["test_loss"] == trainer.evaluate(rows)["eval_loss"]


def test_the_config_has_the_backbones_sizes_and_does_not_save_them_twice():
    config = latent_model().config
    assert (config.hidden_size, config.vocab_size) == (32, config.text_config.vocab_size)
    assert config.to_dict().keys().isdisjoint(["hidden_size", "vocab_size"])


def test_the_stock_trainer_trains_the_backbone_on_labels_and_resumes_its_adapters(tmp_path):
    def weights(resume):
        rows, model = [{"input_ids": [3, 4, 5], "labels": [3, 4, 5]}] * 8, with_random_lora(latent_model())
        args = TrainingArguments(tmp_path, max_steps=2, save_steps=1, use_cpu=True, learning_rate=0.1)
        Trainer(model, args, train_dataset=rows).train(resume)
        return model.backbone.state_dict()

    first, untrained = weights(None), with_random_lora(latent_model()).backbone.state_dict()
    assert any(not torch.equal(first[name], untrained[name]) for name in first)
    assert_close(weights(str(tmp_path / "checkpoint-1")), first, 0)


@pytest.mark.slow
def test_trls_trainers_that_score_answers_are_refused(tmp_path):
    import trl

    model, settings = latent_model(), {"output_dir": str(tmp_path), "use_cpu": True, "bf16": False}
    rows = Dataset.from_list([{"prompt": "3 + 5 ?", "chosen": " 1", "rejected": " 2"}])
    given = {"train_dataset": rows, "processing_class": model.tokenizer}
    with pytest.raises(ValueError, match="GRPO trainer cannot train a model with latents"):
        trl.GRPOTrainer(model, lambda completions, **_: [0.0] * len(completions), trl.GRPOConfig(**settings), **given)
    with pytest.raises(ValueError, match="DPO trainer cannot train a model with latents"):
        trl.DPOTrainer(model, latent_model(), trl.DPOConfig(**settings), **given)
