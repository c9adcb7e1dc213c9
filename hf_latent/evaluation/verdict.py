"""The one verdict on whether a model's latents matter, for the trainer, the card, `eval`, `inspect` and `compare`."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from ..model import LatentConfig
from .controls import Predict, Rows, as_trained, run_controls
from .paired import paired_difference
from .predicting import score_all
from .scoring import Scorer

# The controls that take away all that the latents hold, as a sentence names them.
CONTROLS = {"other_latents": "another question's", "no_latents": "none", "noise": "noise"}
# On many rows a gain that is too small to pay for the latents would else be significant.
MIN_GAIN = 0.02


def latents_verdict(own: Sequence[float], controls: Mapping[str, Sequence[float]]) -> dict[str, Any]:
    """Judge the latents from each row's score with them, and under each of `CONTROLS`.

    They matter if the 95% interval of their paired gain lies above `MIN_GAIN` for every control. The result is plain
    JSON: `matter`, `rows`, each `accuracy`, each control's `gain` with its interval, and a `text` to show.
    """
    gains = {name: paired_difference(own, controls[name]) for name in CONTROLS}
    weakest = min(gains, key=lambda name: gains[name].low)
    matter, accuracy = gains[weakest].low > MIN_GAIN, {name: fmean(controls[name]) for name in CONTROLS}
    scores = ", ".join(f"{accuracy[name]:.1%} with {words}" for name, words in CONTROLS.items())
    finding = "The latents matter" if matter else "There is no evidence that the latents matter"
    return {
        "matter": matter,
        "rows": len(own),
        "accuracy": {"latent": fmean(own), **accuracy},
        "gain": {name: gain._asdict() for name, gain in gains.items()},
        "text": f"{len(own)} held-out rows score {fmean(own):.1%} with the latents, {scores}. {finding}: their gain "
        f"over {CONTROLS[weakest]} is {gains[weakest]}.",
    }


def judge_latents(answer: Predict, config: LatentConfig, rows: Rows, scorer: Scorer, seed: int = 0) -> dict[str, Any]:
    """Answer `rows` with the latents and under the controls, and return `latents_verdict`."""
    own = answer(rows, progress="with latents", **as_trained(config))
    # Without its latents a model may ramble. An answer that is far longer than all of its own is wrong anyway.
    longest = max(len(prediction.token_ids) for prediction in own)
    limit = {} if any(prediction.cut_off for prediction in own) else {"max_new_tokens": 2 * longest + 8}
    controls = run_controls(answer, config, rows, CONTROLS, seed, **limit)
    scores = {name: score_all(scorer, predictions, rows) for name, predictions in controls.items()}
    return latents_verdict(score_all(scorer, own, rows), scores)
