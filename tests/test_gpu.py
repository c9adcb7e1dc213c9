"""A GPU against the CPU, on which every other test checks the values."""

import copy

import pytest
import torch
from transformers import AutoModel, ContinuousBatchingConfig, GenerationConfig

from hf_latent import LatentGRPOConfig, LatentGRPOTrainer
from hf_latent.cli import main

from .helpers import (
    FAMILIES,
    QUESTIONS,
    assert_close,
    generate,
    latent_model,
    logits_of,
    lora,
    loss_and_gradients,
    scramble,
    trainer_for,
    uneven_rows,
    with_random_lora,
    with_random_ranking,
)
from .readable.models import ROWS, learnt, new_model, stir, with_exit

pytestmark = pytest.mark.gpu


def scrambled(family):
    model = with_random_lora(
        latent_model(family, exit_threshold=0.7, latent_exits=True, exit_vocab_size=20 if family == "llama" else None)
    )
    scramble(model.exit_gates, model.latent_exits.gates, std=0.5)
    scramble(model.exit_maps, model.halt_head, std=0.1)
    return with_random_ranking(model)


def gpu_trainer(model, *args, **options):
    trainer = trainer_for(model, *args, use_cpu=False, **options)
    trainer.args._n_gpu = 1
    return trainer


@pytest.mark.parametrize("family", FAMILIES)
def test_every_way_of_generating_equals_the_cpu(family):
    model = scrambled(family)
    on_gpu = copy.deepcopy(model).cuda()
    for questions, options in [
        (QUESTIONS, {}),
        (QUESTIONS, {"early_exit": "skip"}),
        (QUESTIONS, {"halt_threshold": 0.5}),
        (QUESTIONS, {"latent_iterations": 2, "num_beams": 2}),
        (QUESTIONS, {"reasoning": "auto", "min_confidence": 0.5}),
        (QUESTIONS, {"latent_exit_threshold": 0.6}),
        (QUESTIONS[1], {"early_exit": "verified"}),
        (QUESTIONS, {"early_exit": "verified", "prompt_lookup_num_tokens": 3}),
    ]:
        expected, actual = (generate(each, questions, 12, **options) for each in (model, on_gpu))
        for name in ("sequences", "latent_counts", "exit_depths"):
            assert actual[name].tolist() == expected[name].tolist()
        assert_close(logits_of(actual).cpu(), logits_of(expected), 2e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_term_and_gradient_equals_the_cpu(family):
    options = {"exit_weight": 1, "skip_weight": 1}
    logs, gradients = loss_and_gradients(trainer_for(scrambled(family), **options))
    gpu_logs, gpu_gradients = loss_and_gradients(gpu_trainer(scrambled(family), **options))
    assert gpu_logs == pytest.approx(logs, abs=1e-3)
    assert_close({name: gradient.cpu() for name, gradient in gpu_gradients.items()}, gradients, 2e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_teacher_forced_terms_and_gradients_equal_the_cpu(family):
    found = [
        loss_and_gradients(make(with_random_lora(latent_model(family)), latent_training="teacher_forced"))
        for make in (trainer_for, gpu_trainer)
    ]
    (logs, gradients), (gpu_logs, gpu_gradients) = found
    assert gpu_logs == pytest.approx(logs, abs=1e-3)
    assert_close({name: gradient.cpu() for name, gradient in gpu_gradients.items()}, gradients, 2e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_readable_latents_think_exit_and_score_as_on_the_cpu(family):
    model = with_exit(family)
    on_gpu = copy.deepcopy(model).cuda()
    for options in ({}, {"chunk_threshold": 1}, {"latent_exit_threshold": 0.5}, {"prompt_lookup_num_tokens": 3}):
        expected, actual = (generate(each, **options) for each in (model, on_gpu))
        for name in ("sequences", "thought_ids", "latent_depths"):
            assert actual[name].tolist() == expected[name].tolist()
        assert_close(logits_of(actual).cpu(), logits_of(expected), 2e-3)
    ids = torch.tensor([[5, 6, 7]])
    expected, actual = (each.score(ids.to(each.device), ids.to(each.device)) for each in (model, on_gpu))
    assert_close(actual.thought_logprobs.cpu(), expected.thought_logprobs, 2e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_readable_terms_and_gradients_equal_the_cpu(family):
    on_cpu, on_gpu = (
        make(with_random_lora(new_model(family, latent_exits=True)), latent_training="readable")
        for make in (trainer_for, gpu_trainer)
    )
    stir(on_cpu.model.codec, 2)
    on_gpu.model.load_state_dict(on_cpu.model.state_dict())
    (logs, gradients), (gpu_logs, gpu_gradients) = loss_and_gradients(on_cpu), loss_and_gradients(on_gpu)
    assert gpu_logs == pytest.approx(logs, abs=1e-3) and logs["chunk/tokens_per_latent"] > 1
    assert_close({name: gradient.cpu() for name, gradient in gpu_gradients.items()}, gradients, 2e-3)


def test_rewards_move_the_weights_and_the_cuts(tmp_path):
    def shortness(thoughts, **_):
        return [-len("".join(one)) for one in thoughts]

    options = {"per_device_train_batch_size": 32, "max_steps": 2, "latent_cost": 0.1, "beta": 0.1}
    before = copy.deepcopy((model := AutoModel.from_pretrained(learnt(new_model(), tmp_path / "start"))).state_dict())
    # Accelerate's device is global, and that of the latest arguments.
    args = LatentGRPOConfig(tmp_path, save_strategy="no", **options)
    LatentGRPOTrainer(model, shortness, args, ROWS).train()
    moved = {name for name, weight in model.state_dict().items() if not torch.equal(weight.cpu(), before[name])}
    assert model.device.type == "cuda" and all(weight.isfinite().all() for weight in model.parameters())
    assert "codec.gate.output.weight" in moved and any(name.startswith("backbone.") for name in moved)


def test_a_static_cache_and_continuous_batching_give_the_tokens_of_generate():
    model = latent_model(base={"hidden_size": 128}).cuda()
    expected = generate(model).sequences[:, -6:].tolist()
    for _ in range(3):
        assert generate(model, cache_implementation="static").sequences[:, -6:].tolist() == expected
    options = GenerationConfig(max_new_tokens=6, eos_token_id=-1, do_sample=False)
    engine = ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=64)
    outputs = model.generate_batch(model.tokenizer(QUESTIONS).input_ids, options, engine)
    assert [one.generated_tokens for one in outputs.values()] == expected


def test_a_latent_step_that_cuda_graphs_replay_trains_as_an_eager_one():
    def losses(**options):
        model = latent_model(base={"num_hidden_layers": 2})
        options |= {"latent_training": "unrolled", "max_steps": 6, "optim": "sgd"}
        (trainer := gpu_trainer(model, peft_config=lora(), **options)).train()
        return [entry["loss"] for entry in trainer.state.log_history[:6]]

    assert losses(torch_compile_mode="reduce-overhead") == pytest.approx(losses(), rel=2e-3)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("way", [{"skip_weight": 1}, *({"latent_training": x} for x in ("teacher_forced", "readable"))])
def test_mixed_precision_follows_fp32(precision, way):
    def losses(**options):
        trainer = gpu_trainer(latent_model(), learning_rate=1e-3, max_steps=12, exit_weight=1, **way, **options)
        trainer.train()
        return [entry["loss"] for entry in trainer.state.log_history[:12]]

    mixed, exact = losses(**{precision: True}), losses()
    assert mixed[0] == pytest.approx(exact[0], rel=0.05)
    assert mixed[-1] < mixed[0] - (exact[0] - exact[-1]) / 3 < mixed[0]


def test_a_resumed_run_ends_where_a_whole_one_does_and_loads_on_the_cpu(tmp_path):
    options = {"peft_config": lora(lora_dropout=0.1), "max_steps": 4, "save_strategy": "steps", "save_steps": 2}
    for name, checkpoint in (("whole", None), ("resumed", str(tmp_path / "whole/checkpoint-2"))):
        trainer = gpu_trainer(latent_model(), tmp_path / name, eval_rows=uneven_rows(), **options)
        trainer.train(checkpoint)
        trainer.save_model()
    assert trainer.evaluate()["eval_generated_rows"] == len(uneven_rows())
    whole, resumed = (AutoModel.from_pretrained(tmp_path / name) for name in ("whole", "resumed"))
    assert_close(resumed.state_dict(), whole.state_dict(), 1e-3)
    assert_close(logits_of(generate(resumed)), logits_of(generate(trainer.model)).cpu(), 2e-3)


def test_the_commands_use_the_gpu(tmp_path, capsys):
    out, rows = tmp_path / "out", ["task:chain", "--split", "test[:90]"]
    data = ["--dataset_name", "task:chain", "--dataset_train_split", "train[:64]"]
    for command in [
        ["train", "--model_name_or_path", "tiny", *data, "--max_steps", 2, "--bf16", "--output_dir", out],
        ["eval", out, *rows, "--controls", "--max_new_tokens", 2, "--output_dir", tmp_path],
        ["generate", out, QUESTIONS[0]],
        ["inspect", out, QUESTIONS[0], "--output", tmp_path / "page.html"],
        ["calibrate", out, *rows, "--max_new_tokens", 2],
        ["train-exits", "--model_name_or_path", out, *data, "--max_steps", 2, "--output_dir", tmp_path / "fast"],
    ]:
        before = torch.cuda.memory_stats().get("allocation.all.allocated", 0)
        assert not main(list(map(str, command))), capsys.readouterr().err
        assert torch.cuda.memory_stats()["allocation.all.allocated"] > before
