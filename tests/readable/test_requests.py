"""vLLM's form of readable thinking, driven as vLLM's runner drives it, against `generate`."""

import math
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from hf_latent.engines.vllm_plugin.readable import ReadableReplies, draw_uniform, sample
from hf_latent.engines.vllm_plugin.reports import Report
from hf_latent.engines.vllm_plugin.script import Script
from hf_latent.model.latents.options import ReasoningOptions
from hf_latent.model.readable.rollout import sampler

from ..helpers import QUESTIONS, assert_close, generate
from .models import ROWS, listed, random_model

PLACEHOLDER = 0


class NoSyncs(TorchFunctionMode):
    """Fails at a call that reads a value on the host, or whose result's shape depends on values."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = getattr(func, "__name__", "")
        assert name not in ("item", "tolist", "numpy", "nonzero", "unique", "masked_select", "tensor"), name
        assert name not in ("__bool__", "__int__", "__float__", "__index__"), name
        if name in ("__getitem__", "__setitem__"):
            indices = args[1] if isinstance(args[1], tuple) else args[1:2]
            assert not any(torch.is_tensor(index) and index.dtype == torch.bool for index in indices)
            assert name == "__getitem__" or torch.is_tensor(args[2])
        return func(*args, **kwargs or {})


def served(model, questions, threshold=None, drops_every=0):
    """Each request's chunks, first answer token and confidence. They join one by one, and each step reads them all."""
    script = Script(model.config, model.generation_config, ReasoningOptions.resolve(model.config, {}), PLACEHOLDER)
    replies = ReadableReplies(script, model, model.get_input_embeddings(), 8, 128, torch.float32)
    params = SimpleNamespace(temperature=0, top_k=0, top_p=1, min_p=0, seed=None)
    params.extra_args = {"chunk_threshold": threshold}
    waiting, running, chunks, answers, weakest, step = dict(enumerate(questions)), {}, {}, {}, {}, 0
    while waiting or running:
        if waiting:
            slot, question = waiting.popitem()
            running[slot], chunks[slot] = model.tokenizer(question).input_ids, []
            replies.admit(slot, running[slot], len(running[slot]), params)
        sizes, ids = np.array(list(map(len, running.values()))), list(running.values())
        batch = SimpleNamespace(num_reqs=len(sizes), num_tokens=sizes.sum(), num_scheduled_tokens=sizes)
        batch.idx_mapping_np, batch.num_computed_tokens_np = np.array(list(running)), 0 * sizes
        batch.query_start_loc_np, batch.logits_indices = sizes.cumsum() - sizes, torch.tensor(sizes.cumsum() - 1)
        batch.idx_mapping, batch.input_ids = torch.tensor(list(running)), torch.cat(list(map(torch.tensor, ids)))
        batch.positions = torch.cat([torch.arange(size) for size in sizes])
        with NoSyncs():
            embeds = replies.inputs(batch)
        outputs = [model.backbone(inputs_embeds=x[None], output_hidden_states=True) for x in embeds.split(list(sizes))]
        states = torch.cat([output.hidden_states[-1][:, -1] for output in outputs])
        logits = torch.cat([output.logits[:, -1] for output in outputs])
        is_dropped = drops_every and (step := step + 1) % drops_every == 0
        logprobs = (-logits if is_dropped else logits).log_softmax(1)
        with NoSyncs():
            # A step whose output is dropped may have sampled anything.
            written = replies.advance(batch, states, states[:, 0], logprobs, logits.argmax(1))
        for slot, report in () if is_dropped else zip(list(running), map(Report.read, written.tolist()), strict=True):
            chunks[slot] += filter(None, [report.chunk])
            running[slot].append(report.token)
            if report.chunk:
                weakest[slot] = min(weakest.get(slot, 0), report.logprob)
            if report.token != PLACEHOLDER:
                answers[slot] = running.pop(slot)[-1], math.exp(weakest[slot] + report.logprob)
    return [chunks[slot] for slot in sorted(chunks)], [answers[slot] for slot in sorted(answers)]


@pytest.mark.slow
@pytest.mark.parametrize("drops_every", [0, 3])
@pytest.mark.parametrize("threshold", [0, None, 1])
@torch.no_grad()
def test_requests_at_different_steps_think_as_generate_does_without_a_sync(reader, threshold, drops_every):
    for model, questions in ((random_model(), QUESTIONS), (reader, [row["prompt"] for row in ROWS[:3]])):
        expected = generate(model, questions, 1, chunk_threshold=threshold)
        chunks, answers = served(model, questions, threshold, drops_every)
        tokens, confidences = map(torch.tensor, zip(*answers, strict=True))
        assert (chunks, tokens.tolist()) == (listed(expected.thought_ids), expected.sequences[:, -1].tolist())
        assert_close(confidences * ~expected.ran_out, expected.confidence)


@pytest.mark.parametrize("options", [(1, 0, 1, 0), (0.5, 3, 1, 0), (2, 0, 0.6, 0), (1, 0, 1, 0.3)], ids=str)
def test_a_request_samples_as_generate_does(options):
    torch.manual_seed(0)
    logits, (temperature, top_k, top_p, min_p) = torch.randn(8).expand(20_000, -1), options
    per_row = torch.tensor([temperature, top_k or torch.inf, top_p, min_p]).expand(20_000, -1).T
    found = Counter(sample(logits, torch.rand(20_000), *per_row).tolist())
    expected = Counter(sampler(*options)(logits).tolist())
    assert found == pytest.approx(expected, abs=350) and len(found) > 1
    assert sample(logits, torch.rand(20_000), 0 * per_row[0], *per_row[1:]).eq(logits[0].argmax()).all()


def test_a_requests_draws_are_independent():
    digits = (10 * draw_uniform(torch.arange(40_000)[:, None], torch.arange(20, 23))).long()
    counts = Counter(map(tuple, digits.tolist()))
    assert len(counts) == 1000 and max(counts.values()) < 75
