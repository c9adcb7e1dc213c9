"""Choosing `chunk_threshold`: the fastest that has not lost accuracy.

A model learns the cuts that it is trained on, so a higher threshold is not always safer, and each is measured.
"""

from statistics import fmean
from typing import Any

from .controls import Predict, Rows
from .predicting import score_all
from .scoring import Scorer, is_correct
from .summary import majority_baseline

THRESHOLDS = (0.5, 0.7, 0.8, 0.9, 0.97, 1.0)
MEASURED_ROWS = 500
# The accuracy that may be given up, since a few rows' luck decides which threshold is best.
TOLERANCE = 0.01
# The share of the passes below which a saving is not worth any risk.
LEAST_SAVING = 0.05


def choose_threshold(answer: Predict, rows: Rows, scorer: Scorer = is_correct) -> dict[str, Any]:
    """Plain JSON: the `chunk_threshold`, the `rows`, what was `measured` at each threshold, and a `text` to show."""
    measured = []
    for threshold in THRESHOLDS:
        predictions = answer(rows, progress=f"chunk_threshold {threshold}", chunk_threshold=threshold)
        latents, tokens = fmean(p.latents for p in predictions), fmean(p.thought_tokens for p in predictions)
        accuracy = fmean(score_all(scorer, predictions, rows))
        measured.append({"chunk_threshold": threshold, "accuracy": accuracy, "latents": latents, "tokens": tokens})
    best, unmerged = max(entry["accuracy"] for entry in measured), measured[-1]
    # Of equally fast ones, the most accurate, and then the highest.
    kept = [entry for entry in reversed(measured) if round(best - entry["accuracy"], 6) <= TOLERANCE]
    chosen = min(kept, key=lambda entry: (round(entry["latents"], 1), -entry["accuracy"]))
    why = ""
    if best <= majority_baseline([row["completion"] for row in rows], scorer)["accuracy"]:
        chosen, why = unmerged, "no threshold beats always giving the commonest answer, so none is shown to be safe"
    elif unmerged in kept and chosen["latents"] > (1 - LEAST_SAVING) * unmerged["latents"]:
        chosen, why = unmerged, "no lower threshold saves passes and keeps the accuracy"
    lines = [f"{entry['chunk_threshold']:g}: {entry['accuracy']:.1%} in {entry['latents']:.1f}" for entry in measured]
    text = f"On {len(rows)} held-out rows, each chunk_threshold's accuracy and latents are {'; '.join(lines)}. "
    if why:
        text += f"The model answers token by token, as {why}."
    else:
        ratio = chosen["tokens"] / chosen["latents"]
        text += f"The fastest that keeps the accuracy is {chosen['chunk_threshold']:g}, at {ratio:.1f} tokens a latent."
    return {"chunk_threshold": chosen["chunk_threshold"], "rows": len(rows), "measured": measured, "text": text}
