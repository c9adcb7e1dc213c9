"""What differs on a GPU, as far as a CPU can stand in for one."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from transformers import CompileConfig
from transformers.models.lfm2 import modeling_lfm2

from hf_latent import ExitTrainingArguments, LatentTrainingArguments
from hf_latent.model.backbone.decoder import UncachedDecoder
from hf_latent.training.step import fast_paths
from hf_latent.training.step.fast_paths import cached_decoder, can_cache

from ..helpers import assert_close, encode, latent_model, lora, trainer_for
from .flash import StandIn
from .journey import WAYS, answer, journey

FLASH = "flash_attention_2"


@pytest.fixture
def flash(monkeypatch):
    return StandIn(monkeypatch)


@pytest.fixture(scope="module")
def on_cpu(tmp_path_factory):
    return journey(tmp_path_factory.mktemp("cpu"))


@pytest.mark.slow
def test_a_second_device_gives_the_cpus_results_and_catches_a_planted_cpu_tensor(on_cpu, tmp_path):
    command = [sys.executable, "-m", "tests.devices.journey", tmp_path]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert (tmp_path / "found").exists(), done.stderr[-3000:]
    assert_close(load_file(tmp_path / "found"), on_cpu | {"is_on_cpu": torch.tensor(False)}, 1e-3)
    assert done.returncode and "Expected all tensors to be on the same device" in done.stderr.splitlines()[-1]


@pytest.mark.slow
def test_flash_attention_gives_the_results_of_sdpa(on_cpu, flash, tmp_path):
    assert_close(journey(tmp_path, attention=FLASH), on_cpu, 1e-3)
    assert flash.calls > 100


@pytest.mark.parametrize("options", WAYS[:7], ids=str)
def test_flash_attention_keeps_a_sliding_window(flash, options):
    model = latent_model("mistral", base={"sliding_window": 6, "num_hidden_layers": 2})
    expected = answer(model, **options)
    model.backbone.config._attn_implementation = FLASH
    assert_close(answer(model, **options), expected, 1e-3)
    assert flash.calls


@pytest.mark.parametrize(
    ("latents", "options", "keeps"),
    [(3, {}, True), (0, {}, True), (0, {"teacher_weight": 0}, True), (3, {"latent_training": "unrolled"}, False)],
    ids=["teacher-forced", "chain only", "answer only", "unrolled"],
)
def test_every_method_but_the_unrolled_one_trains_with_flash_attention(flash, latents, options, keeps):
    runs = []
    for attention in ("sdpa", FLASH):
        model = latent_model(num_latent_steps=latents)
        model.backbone.config._attn_implementation = attention
        trainer, before = trainer_for(model, optim="sgd", eval_generation_rows=0, **options), flash.calls
        trainer.train()
        runs.append(model.state_dict())
    assert (flash.calls > before) == keeps
    assert_close(*runs, 1e-3)


@pytest.mark.parametrize("bf16", [True, False])
def test_a_model_that_training_raised_to_fp32_uses_flash_attention_only_under_autocast(flash, bf16):
    flash.takes_fp32, model = False, latent_model()
    model.backbone.bfloat16().config._attn_implementation = FLASH
    trainer_for(model, bf16=bf16, max_steps=1).train()
    assert bool(flash.calls) == bf16 and answer(model).isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("when", ["never", "always", "in training mode"])
def test_a_kernel_without_a_backward_pass_is_not_trained_through(dtype, when, monkeypatch):
    model = latent_model("lfm2", base={"layer_types": ["conv", "full_attention"] * 2, "initializer_range": 0.1})
    model.backbone.to(dtype)
    stock, layer = modeling_lfm2.causal_conv1d_update, model.backbone.model.layers[0].conv

    def kernel(*args, **kwargs):
        with torch.set_grad_enabled(when == "never" or (when != "always" and not layer.training)):
            return stock(*args, **kwargs)

    monkeypatch.setattr(modeling_lfm2, "causal_conv1d_update", kernel)
    trainer = trainer_for(model, peft_config=lora(), latent_training="unrolled")
    assert trainer.objective.method.caches == (when == "never")
    assert not can_cache(model, torch.device("meta"))


@pytest.mark.parametrize("precision", ["tf32", "ieee"])
def test_the_trial_allows_for_tf32_only_where_it_is_on(precision, monkeypatch):
    model = latent_model()
    monkeypatch.setattr(torch.backends.cuda, "matmul", SimpleNamespace(fp32_precision=precision))
    for layer in model.backbone.model.layers:
        layer.mlp.register_forward_hook(rounded_by_shape(2e-3))
    assert can_cache(model, model.device) == (precision == "tf32")


def rounded_by_shape(error):
    """As a kernel's rounding does, this depends on the shape, and is the same each time."""
    return lambda _, inputs, x: x * (1 + error * torch.randn(x.shape, generator=torch.manual_seed(x.numel())))


def test_a_model_that_magnifies_rounding_keeps_its_fast_paths():
    model = latent_model()
    for layer in model.backbone.model.layers:
        layer.input_layernorm.register_forward_hook(rounded_by_shape(1e-7))
    model.backbone.model.layers[0].input_layernorm.register_forward_hook(lambda _, inputs, x: x + (4e4 * x).sin() / 4e4)
    exact, fast = (fast_paths._trial(model, one)[1] for one in (UncachedDecoder(model.runner), cached_decoder(model)))
    assert (exact - fast).norm() > fast_paths.EXACT_TOLERANCE * exact.norm()
    assert can_cache(model, model.device)


@pytest.mark.parametrize("options", [{}, {"halt_threshold": 0.1}, {"reasoning": "explicit"}], ids=str)
def test_score_keeps_fewer_activations_under_checkpointing_and_gives_the_same_gradients(options):
    model, runs = latent_model().train(), []
    for _ in range(2):
        inputs, kept = encode(model), []
        with torch.autograd.graph.saved_tensors_hooks(lambda x, kept=kept: kept.append(x.numel()) or x, lambda x: x):
            total = model.score(completion_ids=inputs.input_ids[:, -2:], **inputs, **options).logprobs.sum()
        runs.append((torch.autograd.grad(total, list(model.backbone.parameters())), sum(kept)))
        model.gradient_checkpointing_enable()
    assert_close(runs[1][0], runs[0][0])
    assert runs[1][1] < runs[0][1] / 3


@pytest.mark.parametrize("kind", [LatentTrainingArguments, ExitTrainingArguments])
@pytest.mark.parametrize("name", ["DEEPSPEED", "MEGATRON_LM", "PARALLELISM_CONFIG"])
def test_what_the_launcher_asks_through_the_environment_is_refused_too(kind, name, monkeypatch):
    monkeypatch.setenv(f"ACCELERATE_USE_{name}", "true")
    with pytest.raises(ValueError, match="accelerate launch asks for"):
        kind(use_cpu=True)


def test_a_quantized_base_that_cannot_be_compiled_is_not(monkeypatch):
    model, compiled = latent_model(), []
    monkeypatch.setattr(torch, "compile", lambda **options: compiled.append(options) or (lambda step: step))
    (everywhere := CompileConfig())._compile_all_devices = True
    for can_compile in (False, True):
        model.backbone.hf_quantizer = SimpleNamespace(is_compileable=can_compile)
        answer(model, cache_implementation="static", compile_config=everywhere)
        assert bool(compiled) == can_compile
