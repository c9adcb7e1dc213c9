"""The state machine against the rule as the manual words it, and vLLM's tensor form against the state machine."""

import pytest
import torch

from hf_latent import LatentConfig
from hf_latent.engines.vllm_plugin.thinking import RequestsThinking
from hf_latent.model.latents.layout import END, LATENT, START, ReplyLayout
from hf_latent.model.latents.options import ReasoningOptions
from hf_latent.model.latents.thinking import CHAIN, Thinking

ROWS = 40
SETTINGS = [
    {"reasoning": reasoning, "num_latent_steps": most, "halt_threshold": threshold, "min_confidence": least}
    for reasoning, least in (("latent", 0.9), ("auto", 0.0), ("auto", 0.7), ("auto", 1.0))
    for most in (0, 1, 5)
    for threshold in (None, 0.6)
]


@pytest.fixture(params=SETTINGS, ids=lambda settings: str(list(settings.values())))
def options(request):
    return ReasoningOptions.resolve(LatentConfig(trained_halt_threshold=0.5), request.param)


def confidences(options):
    """`[ROWS, 1 + N]`, from START on, where it must be ignored."""
    return torch.rand(ROWS, 1 + options.num_latent_steps, generator=torch.manual_seed(0))


def decided(options, values):
    """The slots that one row is given after START, up to END or CHAIN, and its confidence."""
    thinking, slots = Thinking(options), [LATENT]
    while slots[-1] == LATENT:
        slots.append(int(thinking.advance(values[thinking.step, None] if thinking.needs_state else None).next_slots))
    return slots[1:], float(thinking.confidence)


def test_a_row_thinks_until_it_is_ready_or_runs_out_and_falls_back_if_it_was_never_sure(options):
    for values in confidences(options):
        at_latents = values[1:].tolist()
        ready = [count for count, value in enumerate(at_latents, 1) if value > (options.halt_threshold or 1)]
        count = min(ready, default=options.num_latent_steps)
        falls_back = options.reasoning == "auto" and max(at_latents[:count], default=0) < options.min_confidence
        assert decided(options, values)[0] == [LATENT] * count + [CHAIN if falls_back else END]


def test_a_batch_decides_as_its_rows_do_alone(options):
    values, batch = confidences(options), Thinking(options, ROWS)
    slots = torch.stack([batch.advance(column).next_slots for column in values.T], dim=1)
    for row, count in enumerate(batch.counts.tolist()):
        assert slots[row, : count + 1].tolist() == decided(options, values[row])[0]


@pytest.mark.parametrize("opener", [(), (7, 8)])
def test_vllms_form_feeds_what_the_state_machine_says_with_requests_at_different_steps(options, opener):
    layout, values = ReplyLayout(opener, options.num_latent_steps, cue=(5, 6)), confidences(options)
    requests, rng = RequestsThinking(options, layout, ROWS), torch.manual_seed(1)
    offsets, fed, ends = torch.full((ROWS,), -len(opener)), [[] for _ in range(ROWS)], {}
    while len(ends) < ROWS:
        rows = torch.tensor([row for row in torch.randperm(ROWS, generator=rng)[:9].tolist() if row not in ends]).long()
        # A preempted request runs its earlier steps again, where the head may round differently.
        again = offsets[rows] - 1
        requests.advance(rows, again, torch.zeros_like(rows).bool(), torch.ones(len(rows)))
        slots, at = requests.slots_at(rows, offsets[rows]), offsets[rows].clamp(0, options.num_latent_steps)
        following, is_hidden = requests.advance(rows, offsets[rows], torch.ones_like(rows).bool(), values[rows, at])
        for row, slot, then, goes_on in zip(*(x.tolist() for x in (rows, slots, following, is_hidden)), strict=True):
            fed[row].append(slot)
            ends |= {row: then} if then == CHAIN or not goes_on else {}
        offsets[rows] += 1
    for row in range(ROWS):
        (*latents, end), confidence = decided(options, values[row])
        assert (fed[row], ends[row]) == ([*opener, START, *latents, *([END, 5, 6] if end == END else [])], end)
        assert options.reasoning != "auto" or float(requests.confidences[row]) == confidence
