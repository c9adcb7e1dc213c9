"""What a run records of its training questions, before its first update."""

from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np

from ...data.summary import sample_rows
from ...model import LatentConfig
from ...model.trust.familiar import Familiar, count_turns

SAMPLED_ROWS = 4000
# Rows of which a checkpoint knows this share are more of the same task.
SAME_TASK = 0.9


def familiar_prompts(config: LatentConfig, encoded: Any) -> Familiar:
    """A few more rows of a checkpoint's own task do not narrow what it knows. Its states are measured anew."""
    rows = sample_rows(encoded, SAMPLED_ROWS)
    if hasattr(encoded, "__len__"):
        import pyarrow.compute as pc

        lengths = pc.list_value_length(encoded.with_format("arrow")["prompt_ids"][:]).to_numpy()
        rows += encoded.select([int(np.argmin(lengths)), int(np.argmax(lengths))])
    prompts = [row["prompt_ids"] for row in rows]
    found, known = Familiar.from_prompts(config, prompts), Familiar.of(config)
    steps = None
    if known and known.questions > found.questions:
        is_known = [not known.why_not_prompt(prompt, count_turns(config, prompt)) for prompt in prompts]
        found, steps = (known, known.steps) if fmean(is_known) >= SAME_TASK else (found, None)
    if config.is_readable:
        chains = [len(row["written_ids"]) - len(config.reply_layout().opener) for row in rows] + (steps or [])
        steps = [min(chains), max(chains)]
    return replace(found, steps=steps, states=None, most_distance=None)
