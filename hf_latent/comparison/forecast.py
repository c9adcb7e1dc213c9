"""One forecast for the whole comparison, once the first model's first updates have been timed.

An update of another model is scaled from those by its multiplications, and answers are priced by timing single passes.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import torch

from ..data.encoding import Encoder
from ..data.summary import sample_evenly
from ..evaluation.chunk_thresholds import MEASURED_ROWS, THRESHOLDS
from ..evaluation.timing import LOOKUP_ROWS, LOOKUPS
from ..evaluation.verdict import CONTROLS
from ..training import LatentTrainer
from ..training.runtime.progress import ACCURACY_REPORTS, REPORTED_ROWS, duration
from .measuring import CONTROL_ROWS

SAMPLED_ROWS = 200


@dataclass(frozen=True)
class Job:
    """The kinds of model that are still to be trained, with the next one first, and how all are then measured."""

    kinds: Sequence[str]
    test_rows: int
    timed_rows: int
    batch_size: int


class JobForecast:
    """For the trainer of the job's next model, before it trains."""

    def __init__(self, job: Job, trainer: LatentTrainer, examples: object) -> None:
        model, rows = trainer.model, sample_evenly(examples, SAMPLED_ROWS)
        config, self.kinds, encoder = model.config, job.kinds, Encoder(model.tokenizer, model.config)
        ids = encoder({name: [row[name] for row in rows] for name in rows[0]})
        prompt, chain, answer = (fmean(map(len, ids[name])) for name in ("prompt_ids", "written_ids", "answer_ids"))
        latents = chain if config.is_readable else min(config.num_latent_steps, fmean(map(len, ids["step_ids"])))
        self.passes = {"latent": latents + answer + 2, "chain": chain + answer + 1, "answer_only": answer + 1}
        text = config.get_text_config()
        head = config.vocab_size * text.hidden_size
        body = max(
            model.backbone.num_parameters(exclude_embeddings=True) - head * (not text.tie_word_embeddings), head / 100
        )
        self.work = {kind: body * (prompt + count) + head * count for kind, count in self.passes.items()}
        if interval := trainer.args.written_chain_interval:
            self.work["latent"] += (self.work["chain"] - self.work["latent"]) / interval
        # Sharded weights cannot be timed by themselves.
        self.scoring = None if trainer.is_fsdp_enabled else self._scoring(job, trainer, math.ceil(prompt))

    def _scoring(self, job: Job, trainer: LatentTrainer, prompt: int) -> float:
        model = trainer.model
        prefill, single, batched = (_time_pass(trainer, *shape) for shape in ((1, prompt), (1, 1), (job.batch_size, 1)))
        settings = {
            kind: len(THRESHOLDS) if kind == "latent" and model.config.is_readable else 1 for kind in self.passes
        }
        held, seconds = trainer.eval_dataset, 0.0
        held_rows = len(held) if hasattr(held, "__len__") else 0
        for kind, passes in self.passes.items():
            scored = settings[kind] * job.test_rows + (kind == "latent") * (1 + len(CONTROLS)) * min(
                job.test_rows, CONTROL_ROWS
            )
            if kind in job.kinds:
                scored += ACCURACY_REPORTS * min(held_rows, REPORTED_ROWS) + settings[kind] * min(
                    held_rows, MEASURED_ROWS
                )
            timed = settings[kind] * min(job.timed_rows, job.test_rows) + (1 + len(LOOKUPS)) * LOOKUP_ROWS
            seconds += scored * (prefill + passes * batched / job.batch_size) + timed * (prefill + passes * single)
        return seconds

    def __call__(self, each: float, left: int, updates: int) -> str:
        """From the seconds of one update, and how many this model has `left` of its `updates`."""
        own, *others = self.kinds
        training = each * (left + updates * sum(self.work[kind] / self.work[own] for kind in others))
        models = f"{duration(training)} to train {len(self.kinds)} model{'s' * bool(others)}"
        if self.scoring is None:
            return f"Expected time for the whole comparison: about {models}, and then the scoring."
        parts = f"{models}, and {duration(self.scoring)} to score"
        return f"Expected time for the whole comparison: about {duration(training + self.scoring)}; {parts}."


@torch.no_grad()
def _time_pass(trainer: LatentTrainer, rows: int, tokens: int) -> float:
    """The faster of two, with the LM head on each row's last token."""
    model, times = trainer.model, []
    limit = model.config.position_limit or tokens
    ids = torch.zeros(rows, min(tokens, limit), dtype=torch.long, device=model.device)
    # Dropout must not move the run's random state.
    with torch.random.fork_rng([] if model.device.type == "cpu" else [model.device], device_type=model.device.type):
        for _ in range(2):
            start = time.perf_counter()
            states = model.backbone.get_decoder()(input_ids=ids, use_cache=False)[0][:, -1]
            model.get_output_embeddings()(states).sum().item()
            times.append(time.perf_counter() - start)
    return min(times)
