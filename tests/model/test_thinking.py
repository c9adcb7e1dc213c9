"""The state machine against the rule as the manual words it, and vLLM's tensor form against the state machine."""

import pytest
import torch

from hf_latent import LatentConfig
from hf_latent.engines.vllm_plugin.thinking import RequestsThinking
from hf_latent.model.latents.layout import END, LATENT, START, ReplyLayout
from hf_latent.model.latents.options import ReasoningOptions
from hf_latent.model.latents.thinking import Thinking

ROWS = 40
SETTINGS = [{"num_latent_steps": most, "halt_threshold": threshold} for most in (0, 1, 5) for threshold in (None, 0.6)]


@pytest.fixture(params=SETTINGS, ids=lambda settings: str(list(settings.values())))
def options(request):
    return ReasoningOptions.resolve(LatentConfig(trained_halt_threshold=0.6), request.param)


def readiness(options):
    """`[ROWS, 1 + N]`, from START on, where it must be ignored."""
    return torch.rand(ROWS, 1 + options.num_latent_steps, generator=torch.manual_seed(0))


def decided(options, values):
    """How many latents one row takes, and whether they ran out."""
    thinking = Thinking(options)
    while thinking.advance(values[thinking.step, None] if thinking.needs_state else None).goes_on:
        pass
    return int(thinking.counts), options.has_run_out(int(thinking.counts), float(thinking.readiness))


def test_a_row_thinks_until_it_is_ready_or_runs_out(options):
    for values in readiness(options):
        ready = [count for count, value in enumerate(values[1:].tolist(), 1) if value > (options.halt_threshold or 1)]
        ran_out = bool(options.halt_threshold and options.num_latent_steps and not ready)
        assert decided(options, values) == (min(ready, default=options.num_latent_steps), ran_out)


def test_a_batch_decides_as_its_rows_do_alone(options):
    values, batch = readiness(options), Thinking(options, ROWS)
    for column in values.T:
        batch.advance(column)
    assert batch.counts.tolist() == [decided(options, row)[0] for row in values]


@pytest.mark.parametrize("opener", [(), (7, 8)])
def test_vllms_form_feeds_what_the_state_machine_says_with_requests_at_different_steps(options, opener):
    layout, values = ReplyLayout(opener, options.num_latent_steps, cue=(5, 6)), readiness(options)
    requests, rng = RequestsThinking(options, layout, ROWS), torch.manual_seed(1)
    offsets, fed, ended = torch.full((ROWS,), -len(opener)), [[] for _ in range(ROWS)], set()
    while len(ended) < ROWS:
        rows = torch.tensor(
            [row for row in torch.randperm(ROWS, generator=rng)[:9].tolist() if row not in ended]
        ).long()
        # A preempted request runs its earlier steps again, where the head may round differently.
        again = offsets[rows] - 1
        requests.advance(rows, again, torch.zeros_like(rows).bool(), torch.ones(len(rows)))
        slots, at = requests.slots_at(rows, offsets[rows]), offsets[rows].clamp(0, options.num_latent_steps)
        at_latent, _, is_hidden = requests.advance(rows, offsets[rows], torch.ones_like(rows).bool(), values[rows, at])
        assert at_latent.equal(slots == LATENT)
        for row, slot in zip(rows.tolist(), slots.tolist(), strict=True):
            fed[row].append(slot)
        ended.update(rows[~is_hidden].tolist())
        offsets[rows] += 1
    for row in range(ROWS):
        assert fed[row] == [*opener, START, *[LATENT] * decided(options, values[row])[0], END, 5, 6]
