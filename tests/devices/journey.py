"""Each kind of training, a resume, `train-exits` and `generate`, to be run on a device and compared with the CPU."""

import sys
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import save_file

if __name__ == "__main__":
    from . import simulated

    simulated.install()

import datasets

from hf_latent import ExitTrainer, ExitTrainingArguments

from ..helpers import QUESTIONS, encode, latent_model, logits_of, lora, trainer_for

WAYS = [
    {},
    {"halt_threshold": 0.1},
    {"reasoning": "explicit"},
    {"reasoning": "auto", "min_confidence": 0.12},
    {"num_beams": 2},
    {"cache_implementation": "static"},
    {"cache_implementation": "static", "halt_threshold": 0.1},
    {"early_exit": "verified", "exit_threshold": 0.0},
    {"early_exit": "skip", "exit_threshold": 0.1},
]


def answer(model, **options):
    fixed = {"max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True, "eos_token_id": None}
    return logits_of(model.generate(**encode(model).to(model.device), **fixed, **options)).cpu()


def train(folder, way, attention="sdpa", use_cpu=True, resume=None):
    model = latent_model(base={"num_hidden_layers": 2})
    model.backbone.config._attn_implementation = attention
    options = {"max_steps": 2, "save_strategy": "steps", "save_steps": 1, "optim": "sgd"}
    options |= {"use_cpu": use_cpu, "dataloader_pin_memory": False, "latent_training": way}
    trainer_for(model, folder, peft_config=lora(), **options).train(resume)
    return model


def journey(folder, **setting):
    """Every result, by name."""
    found = {}
    for way in ("readable", "unrolled", "teacher_forced"):
        for name, resume in (("whole", None), ("resumed", folder / way / "whole/checkpoint-1")):
            model = train(folder / way / name, way, resume=resume, **setting)
            found |= {f"{way} {name} {key}": weight.cpu().clone() for key, weight in model.state_dict().items()}
        if way == "readable":
            inputs, chunks = encode(model).to(model.device), {"chunk_threshold": 0, "num_latent_steps": 2}
            found["thoughts"] = answer(model, **chunks)
            scored = model.score(completion_ids=inputs.input_ids[:, -1:], **inputs, **chunks)
            found["scored thoughts"] = scored.thought_logprobs.detach().cpu()
    found |= {f"generate {options}": answer(model, **options) for options in WAYS}
    inputs = encode(model).to(model.device)
    found["score"] = model.score(completion_ids=inputs.input_ids[:, -1:], **inputs).logprobs.detach().cpu()
    options = {"use_cpu": setting.get("use_cpu", True), "dataloader_pin_memory": False, "disable_tqdm": True}
    args = ExitTrainingArguments(str(folder / "exits"), max_steps=1, max_new_tokens=3, save_strategy="no", **options)
    with mock.patch.object(datasets.config, "HF_DATASETS_CACHE", folder / "cache"):
        ExitTrainer(model, args, QUESTIONS).train()
    return found | {"drafted": answer(model), "is_on_cpu": torch.tensor(model.device.type == "cpu")}


if __name__ == "__main__":
    out = Path(sys.argv[1])
    save_file({name: value.contiguous() for name, value in journey(out, use_cpu=False).items()}, out / "found")
    with mock.patch(
        "hf_latent.training.methods.teacher_forcing.passes.gaussian_noise", lambda _, width, step: torch.ones(width)
    ):
        train(out / "planted", "teacher_forced", use_cpu=False)
