"""Scoring and timing the three models on the same rows, into the contents of comparison.json."""

import random
from collections.abc import Mapping
from functools import partial
from itertools import combinations
from statistics import fmean
from typing import Any

import numpy as np

from ..data.holdout import question_groups
from ..data.summary import spread
from ..engines.base import KINDS, Engine
from ..evaluation.controls import Rows
from ..evaluation.paired import CONFIDENCE, by_group, paired_difference
from ..evaluation.predicting import Prediction, score_all
from ..evaluation.scoring import Scorer
from ..evaluation.scoring.breakdown import break_down
from ..evaluation.summary import costs, interval, majority_baseline
from ..evaluation.timing import LOOKUP_ROWS, count_passes, fastest_lookup, predict_in_turns
from .dial import recommend_point, thresholds_of
from .recommendation import UNDECIDED, Recommendation, in_points, recommend

CONTROL_ROWS = 500
NONE_HAS_LEARNT = (
    "Use none of them: each does worse than always giving the commonest answer. Train on more rows, or for more epochs."
)


def measure(
    engines: Mapping[str, Engine], rows: Rows, margin: float, scorer: Scorer, timed_rows: int, batch_size: int
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The report, and a line for each model's answer to each row."""
    answers = {kind: partial(engine.predict, do_sample=False) for kind, engine in engines.items()}
    thresholds, own = thresholds_of(engines["latent"].config)
    # The points of the dial are measured as further models.
    dial = {value: "latent" if value == own else f"chunk_threshold {value:g}" for value in thresholds}
    answers |= {dial[value]: partial(answers["latent"], chunk_threshold=value) for value in dial if value != own}
    predictions = {kind: answer(rows, batch_size, progress=KINDS.get(kind, kind)) for kind, answer in answers.items()}
    by_row = {kind: score_all(scorer, found, rows) for kind, found in predictions.items()}
    groups, references = question_groups(rows), [row["completion"] for row in rows]
    scores = {kind: by_group(found, groups) for kind, found in by_row.items()}
    questions = [rows[index] for index in map(random.Random(0).choice, groups)]
    verdict = engines["latent"].judge_latents(spread(questions, CONTROL_ROWS), scorer, batch_size)
    tried = spread(questions, min(timed_rows, LOOKUP_ROWS))
    options = {kind: fastest_lookup(answers[kind], tried) for kind in engines}
    options = dict.fromkeys(answers, options["latent"]) | options
    timed = predict_in_turns({k: partial(answers[k], **options[k]) for k in answers}, spread(questions, timed_rows))
    described: dict[str, dict[str, Any]] = {
        kind: _describe(engines.get(kind, engines["latent"]), predictions[kind], scores[kind], timed[kind])
        | {"timed_with": options[kind]}
        for kind in answers
    }
    for kind in engines:
        described[kind] |= break_down([found.answer for found in predictions[kind]], references, by_row[kind])
    for model in described.values():
        model["speed"] = described["chain"]["latency"]["median"] / model["latency"]["median"]
    models = {kind: described[kind] for kind in engines}
    fastest_first = sorted(models, key=lambda kind: models[kind]["latency"]["median"])
    found = recommend({kind: scores[kind] for kind in fastest_first}, margin)
    reason = _reason(found, models, margin, len(groups))
    majority = majority_baseline([row["completion"] for row in questions], scorer)
    if max(model["accuracy"] for model in models.values()) < majority["accuracy"]:
        found, reason = Recommendation(UNDECIDED, ()), NONE_HAS_LEARNT
    report = {
        "recommendation": found.choice,
        "reason": reason,
        "rows_needed": found.rows_needed,
        "margin": margin,
        "confidence": CONFIDENCE,
        "rows": len(rows),
        "questions": len(groups),
        "timed_rows": len(timed["latent"]),
        "engine": engines["latent"].runs_on,
        "hardware": engines["latent"].hardware,
        "models": models,
        "differences": [
            {"model": first, "minus": second, **paired_difference(scores[first], scores[second])._asdict()}
            for first, second in combinations(models, 2)
        ],
        "controls": verdict,
        "majority": majority,
    }
    if dial:
        points = {value: {k: v for k, v in described[name].items() if k != "training"} for value, name in dial.items()}
        baselines = {kind: scores[kind] for kind in engines if kind != "latent"}
        report["dial"] = recommend_point(points, {value: scores[dial[value]] for value in dial}, baselines, own, margin)
    lines = [
        {"model": kind, "prompt": row["prompt"], "reference": row["completion"], "score": score} | vars(prediction)
        for kind in engines
        for row, prediction, score in zip(rows, predictions[kind], by_row[kind], strict=True)
    ]
    return report | {"notes": _notes(report)}, lines


def _describe(engine: Engine, found: list[Prediction], scores: list[float], timed: list[Prediction]) -> dict[str, Any]:
    summary, settings = costs(found), engine.run.get("settings", {})
    seconds = [prediction.seconds for prediction in timed]
    return {
        "accuracy": fmean(scores),
        "interval": interval(fmean(scores), len(scores)),
        **{key: value for key, value in summary.items() if key in ("latents", "written_tokens", "tokens_per_latent")},
        "cut_off": sum(prediction.cut_off for prediction in found),
        "passes": fmean(count_passes(engine.config, prediction) for prediction in found),
        "latency": {
            "median": float(np.median(seconds)),
            "p95": float(np.percentile(seconds, 95)),
            "mean": fmean(seconds),
        },
        "training": {
            "updates": settings.get("updates"),
            "rows_per_update": settings.get("global_batch"),
            "rows": engine.run.get("data", {}).get("rows"),
            "seconds": engine.run.get("training_seconds"),
            "hardware": settings.get("hardware"),
        },
    }


def _reason(found: Recommendation, models: Mapping[str, Any], margin: float, rows: int) -> str:
    points = in_points(margin)
    worse = "".join(f" The {KINDS[kind]} model is faster, but more than {points} behind." for kind in found.passed_over)
    if found.choice != UNDECIDED:
        speed = "" if found.choice == "chain" else f", and is {models[found.choice]['speed']:.1f}× as fast as the chain"
        return f"Use the {KINDS[found.choice]} model. It is the fastest within {points} of the best{speed}.{worse}"
    doubt = (
        f"{rows:,} questions cannot tell whether the {KINDS[str(found.in_doubt)]} model is within {points} of the best"
    )
    if found.rows_needed is None:
        return f"Undecided: {doubt}. Its gap is so near that margin that more may not help; choose another.{worse}"
    return f"Undecided: {doubt}. If these scores hold, about {found.rows_needed:,} questions would do.{worse}"


def _notes(report: Mapping[str, Any]) -> list[str]:
    """What could make the recommendation mislead."""
    models, majority, notes = report["models"], report["majority"]["accuracy"], []
    if max(model["interval"][0] for model in models.values()) <= majority:
        notes.append(f"No model clearly beats always giving the commonest answer, which scores {majority:.1%}.")
    if report["questions"] < report["rows"]:
        notes.append(
            f"The {report['rows']:,} test rows count as {report['questions']:,}: a question that is repeated counts "
            "once, and so does a conversation."
        )
    if report["recommendation"] == "latent" and not report["controls"]["matter"]:
        notes.append("The latent model's lead is not shown to come from what its latents hold.")
    if len({(model["training"]["updates"], model["training"]["rows_per_update"]) for model in models.values()}) > 1:
        notes.append(
            "The models are not known to have had equal training, so this compares them, and not their methods."
        )
    own, chain = (models[kind]["training"]["rows"] for kind in ("latent", "chain"))
    if "dial" in report and own and chain and own < chain:
        notes.append(
            f"The latent model trained on {own:,} rows and the chain-only one on {chain:,}. Without held-out rows, "
            "readable latents set some aside to measure chunk_threshold on."
        )
    return notes + [
        f"{model['cut_off']} of the {KINDS[kind]} model's answers were cut off at max_new_tokens or the position "
        "limit. It needs more tokens, or has not learnt to stop."
        for kind, model in models.items()
        if model["cut_off"]
    ]
