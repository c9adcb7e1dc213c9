"""Timing the answers of several models against one another, and counting their passes."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from transformers.utils.logging import tqdm

from ..model import LatentConfig
from .controls import Predict
from .predicting import Prediction

LOOKUPS, LOOKUP_ROWS = (0, 2, 5, 10), 5
# A smaller share of the time may be luck.
LEAST_GAIN = 0.05


def predict_in_turns(models: Mapping[str, Predict], rows: Sequence[Mapping[str, Any]]) -> dict[str, list[Prediction]]:
    """Each model's answers at batch 1, after a warm-up. They take turns on each row, so drift slows them all alike."""
    for answer in models.values():
        answer(rows[-1:])
    progress = tqdm(rows, desc="timing", leave=False, disable=None)
    turns = [{name: answer([row])[0] for name, answer in models.items()} for row in progress]
    return {name: [turn[name] for turn in turns] for name in models}


def fastest_lookup(answer: Predict, rows: Sequence[Mapping[str, Any]]) -> dict[str, int]:
    """The option for prompt lookup that is fastest on `rows` and changes no token; none if the default is as good."""
    settings = {"default": answer}
    for count in LOOKUPS:
        with suppress(ValueError):  # Not every model and engine takes drafts.
            answer(rows[:1], max_new_tokens=1, prompt_lookup_num_tokens=count)
            settings[str(count)] = partial(answer, prompt_lookup_num_tokens=count)
    found = predict_in_turns(settings, rows)
    tokens = {name: [one.token_ids for one in predictions] for name, predictions in found.items()}
    seconds = {name: sum(one.seconds for one in found[name]) for name in found if tokens[name] == tokens["default"]}
    best = min(seconds, key=seconds.__getitem__)
    return {"prompt_lookup_num_tokens": int(best)} if seconds[best] < (1 - LEAST_GAIN) * seconds["default"] else {}


def count_passes(config: LatentConfig, prediction: Prediction) -> int:
    """The sequential passes of the backbone that one answer takes by itself, in the config's way and without drafts."""
    layout = config.reply_layout(config.reasoning)
    chosen = len(prediction.token_ids) - len(layout.opener) - (0 if prediction.used_chain else len(layout.closer))
    chosen += prediction.discarded_tokens
    if layout.is_readable:
        return prediction.latents + chosen
    if not layout.has_latents:
        return chosen
    # The prompt with START, and then each latent. Unless the model must halt there, its last shares a pass with END.
    thinking = 1 + min(prediction.latents, config.num_latent_steps - 1)
    if config.latent_iterations is not None:
        thinking = min(config.latent_iterations, config.num_latent_steps)
    elif config.trained_halt_threshold is not None and config.halt_threshold is not None:
        thinking = 1 + prediction.latents
    return thinking + chosen
