"""Tiny models of each family, rows, trainers, and references that share no code with the library's passes."""

import functools
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager, suppress

import pytest
import torch
from peft import LoraConfig
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.testing_utils import CaptureLogger
from transformers.utils import logging

from hf_latent import LatentForCausalLM, LatentTrainer, LatentTrainingArguments
from hf_latent.data.tasks import generate_rows
from hf_latent.data.tiny import tiny_tokenizer
from hf_latent.evaluation.calibration.familiarity import measure_replies, with_replies
from hf_latent.model.trust.familiar import Familiar, distances, state_scale

GROUPED = {"num_key_value_heads": 2, "intermediate_size": 48}
FAMILIES = {
    "gpt2": {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0},
    "llama": GROUPED,
    "qwen3": {**GROUPED, "head_dim": 8},
    "mistral": {**GROUPED, "sliding_window": 4},
    "gemma3_text": {
        **GROUPED,
        "head_dim": 8,
        "sliding_window": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "final_logit_softcapping": 5.0,
        "tie_word_embeddings": False,
    },
    "gpt_neox": {"intermediate_size": 48},
    "phi3": GROUPED,
    "mixtral": {**GROUPED, "num_local_experts": 2, "num_experts_per_tok": 2},
}
# Each breaks an assumption that the families above share.
UNUSUAL = {
    "bloom": {},  # no position ids, and layers that return tuples
    "granite": {**GROUPED, "embedding_multiplier": 3.0, "logits_scaling": 2.0},
    "lfm2": {**GROUPED, "layer_types": ["conv", "full_attention"] * 2},
    "llama4_text": {
        **GROUPED,
        "head_dim": 8,
        "intermediate_size_mlp": 48,
        "attention_chunk_size": 4,
        "num_local_experts": 2,
    },
}
RECURRENT = {**GROUPED, "mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8}
QUESTIONS = ["3 + 5 ?", "1 * 2 - 4 + 6 * 3 ?", "4", "2 - 6 * 5 ?"]
tokenizer = functools.cache(tiny_tokenizer)


def backbone(family="llama", seed=0, **overrides):
    torch.manual_seed(seed)
    shape = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 4, "max_position_embeddings": 128}
    tokens = {"vocab_size": len(tokenizer()), "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    options = {**shape, **tokens, "initializer_range": 0.2, **(FAMILIES | UNUSUAL).get(family, {}), **overrides}
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **options)).eval()


def fine_tuned(replies, updates=40):
    """A plain causal LM that has learnt by heart to give each prompt its reply, and to stop."""
    model, encode = backbone().train(), tokenizer()
    texts = [[*encode(prompt + reply).input_ids, encode.eos_token_id] for prompt, reply in replies.items()]
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(updates):
        sum(model(ids, labels=ids).loss for ids in (torch.tensor([text]) for text in texts)).backward()
        optimizer.step(), optimizer.zero_grad()
    return model.eval()


def latent_model(family="llama", seed=0, base=None, **config):
    return LatentForCausalLM.from_backbone(
        backbone(family, seed, **base or {}), tokenizer(), **{"num_latent_steps": 3, **config}
    )


@torch.no_grad()
def scramble(*modules, std=0.3):
    for module in modules:
        for weight in module.parameters():
            weight.normal_(std=std)


def with_random_gates(family, map_std=0.1, **config):
    model = latent_model(family, **config)
    scramble(model.exit_gates, std=0.5)
    scramble(model.exit_maps, std=map_std)
    return with_random_ranking(model)


def with_random_halting(family="llama", **config):
    """Over QUESTIONS, its head is sure of some rows and not of others, after different numbers of latents."""
    model = latent_model(family, **{"num_latent_steps": 5, **config})
    scramble(model.halt_head, std=0.2)
    with torch.no_grad():
        logits = model.halt_head(generate(model, tokens=1).latent_states)
        second, third = logits[:, :-1].amax(1).sort().values[1:3]
        model.halt_head.ready.bias -= (second + third) / 2
    return model


def with_split_flags(model):
    """Of QUESTIONS, all are familiar prompts, but some have unfamiliar states and some unsure answers."""
    config, prompts = model.config, model.tokenizer(QUESTIONS).input_ids
    replies = measure_replies(model, prompts)
    config.familiar = with_replies(config, Familiar.from_prompts(config, prompts), replies) | {"most_new_pairs": 1}
    output = generate(model, tokens=5)
    states = zip(output.latent_states, output.latent_counts, strict=True)
    far = sorted(float(distances(own[: count - 1], state_scale(config)).mean()) for own, count in states if count > 1)
    config.familiar["most_distance"] = sum(far[-2:]) / 2
    config.error_bound = {"unsure_below": float(output.confidence.sort().values[-2:].mean())}
    return model


def doubts(prediction):
    """To compare with those of another engine."""
    return pytest.approx(prediction.confidence, rel=0.03, abs=1e-30), prediction.unsure, prediction.unfamiliar_reason


def with_random_ranking(model):
    if model.config.exit_vocab_size is not None:
        model.exit_vocab.ranking = torch.randperm(len(tokenizer()))
    return model


def exit_tokens(model):
    size = model.config.exit_vocab_size
    return torch.arange(len(tokenizer())) if size is None else model.exit_vocab.ranking[:size]


def lora(**options):
    return LoraConfig(**{"r": 4, "target_modules": "all-linear", **options})


def with_random_lora(model):
    model.add_adapters(lora())
    scramble(*(module for name, module in model.named_modules() if name.endswith("lora_B")), std=0.05)
    return model


def encode(model, questions=QUESTIONS):
    return model.tokenizer(questions, return_tensors="pt", padding=True).to(model.device)


def generate(model, questions=QUESTIONS, tokens=6, **options):
    """A fixed number of tokens, with their logits."""
    fixed = {"max_new_tokens": tokens, "eos_token_id": None, "return_dict_in_generate": True, "output_logits": True}
    return model.generate(**encode(model, questions), **{**fixed, **options})


def logits_of(output):
    return torch.stack(output.logits, dim=1)


def uncached_thought(model, ids, steps=None):
    """The embeddings up to the cue's end, and the latent states, from whole passes over one unpadded row."""
    embeds, states = torch.cat([model.embed(ids), model.thinker.start[None]]), []
    for _ in range(model.config.num_latent_steps if steps is None else steps):
        embeds = torch.cat([embeds, model.thinker.projection(final_states(model, embeds)[-1:])])
        states.append(final_states(model, embeds)[-1])
    return torch.cat([embeds, model.thinker.end[None], model.embed(torch.tensor(model.config.cue_ids))]), states


def final_states(model, embeds):
    return model.backbone(inputs_embeds=embeds[None], use_cache=False, output_hidden_states=True).hidden_states[-1][0]


@torch.no_grad()
def uncached_logits(model, question, tokens=6, steps=None):
    embeds, _ = uncached_thought(model, encode(model, question).input_ids[0], steps)
    logits = []
    for _ in range(tokens):
        logits.append(model.backbone(inputs_embeds=embeds[None], use_cache=False).logits[0, -1])
        embeds = torch.cat([embeds, model.embed(logits[-1].argmax()[None])])
    return torch.stack(logits)


def uneven_rows(count=12):
    """Rows that differ in prompt, chain and answer length. One has no steps, and one has a single step."""
    rows = generate_rows("chain", size=count)
    for index, row in enumerate(rows):
        row["completion"] += " 4" * (index % 3)
    rows[1]["steps"], rows[2]["steps"] = [], rows[2]["steps"][:1]
    return rows


def arguments(output_dir=None, **options):
    defaults = {
        "max_steps": 2,
        "per_device_train_batch_size": 4,
        "learning_rate": 1e-2,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
        "use_cpu": True,
    }
    folder = output_dir or tempfile.mkdtemp(dir=os.environ["HF_HOME"])
    return LatentTrainingArguments(str(folder), **{**defaults, **options})


def trainer_for(model, output_dir=None, rows=None, peft_config=None, extra_losses=None, eval_rows=None, **options):
    return LatentTrainer(
        model,
        args=arguments(output_dir, **options),
        train_dataset=uneven_rows() if rows is None else rows,
        eval_dataset=eval_rows,
        peft_config=peft_config,
        extra_losses=extra_losses,
    )


def unrolled_trainer(model, *args, **options):
    return trainer_for(model, *args, latent_training="unrolled", **options)


def decoded_labels(trainer, branch):
    """What the first row teaches the model to write in the `branch` "teacher" or "answer"."""
    labels = trainer.data_collator([trainer.train_dataset[0]])[f"{branch}_labels"]
    return trainer.processing_class.decode(labels[labels >= 0])


def loss_and_gradients(trainer, batches=1, step=0, total_steps=1):
    """The logged terms and the gradients of update `step`, over all the rows in their order."""
    rows, model, logs = list(trainer.train_dataset), trainer.model.train(), Counter()
    size = len(rows) // batches
    collated = [trainer.data_collator(rows[start : start + size]) for start in range(0, len(rows), size)]
    collated = list(map(trainer._prepare_input, collated))
    update = trainer.objective.plan_update(collated, step, total_steps)
    model.zero_grad()
    for batch in collated:
        loss, values = trainer.compute_loss(model, batch, return_outputs=True, num_items_in_batch=update)
        loss.backward()
        logs.update({name: value.item() for name, value in values.items()})
    return dict(logs), {name: w.grad.clone() for name, w in model.named_parameters() if w.requires_grad}


def states_of(trainer, rows=None):
    """What the terms would read in the first update, on the encoded `rows` or on all."""
    batch = trainer.data_collator(rows or list(trainer.train_dataset))
    return trainer.objective.run(trainer.model, batch, trainer.objective.plan_update([batch]))


def warnings_of(call):
    """What the code that ships in a checkpoint logs."""
    with CaptureLogger(logging.get_logger("transformers.hf_latent")) as captured:
        call()
    return captured.out


def assert_close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def run_outside(script, *args, cwd, env=None, blocked=("hf_latent",)):
    """Run `script` where the `blocked` packages cannot be imported, and return the JSON on its last line."""
    prelude = f"import sys, json\nsys.modules.update(dict.fromkeys({list(blocked)}))\n"
    command = [sys.executable, "-c", prelude + script, *map(str, args)]
    done = subprocess.run(
        command, cwd=cwd, env=env, capture_output=True, text=True, timeout=300, stdin=subprocess.DEVNULL
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout.splitlines()[-1])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def is_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def listening(command, port, log, env=None, seconds=120):
    """Start a server on loopback, and yield its base URL once it takes connections. All its processes then end."""
    options = {"stdin": subprocess.DEVNULL, "env": os.environ | (env or {}), "start_new_session": True}
    with (
        log.open("w") as file,
        subprocess.Popen(list(map(str, command)), stdout=file, stderr=file, **options) as server,
    ):
        try:
            deadline = time.monotonic() + seconds
            while "Application startup complete" not in log.read_text() or not is_open(port):
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()[-5000:]
                time.sleep(0.5)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)


def serving(folder, *flags, trusts_code=True):
    """`transformers serve` on loopback, in a process that cannot import this package. Yields its base URL."""
    code = "import sys; sys.modules['hf_latent'] = None; from transformers.cli.transformers import main; main()"
    port, log = free_port(), folder.with_name("serve.log")
    command = [
        sys.executable,
        "-c",
        code,
        "serve",
        folder,
        *flags,
        *(["--trust-remote-code"] if trusts_code else []),
        *f"--host 127.0.0.1 --port {port}".split(),
    ]
    return listening(command, port, log)
