"""A comparison as one self-contained page, with a plot of accuracy against time per answer."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..engines.base import KINDS
from ..evaluation.pages import render_page
from .tables import milliseconds, tables

# The plot's edges, in the picture's units.
LEFT, RIGHT, TOP, BOTTOM = 60, 740, 30, 300
# How far the time axis reaches past the fastest and the slowest answer, as a factor.
TIME_PADDING = 1.6


def render_comparison(report: Mapping[str, Any]) -> str:
    models = report["models"]
    curve = report["dial"]["points"] if "dial" in report else []
    shortest = min(model["latency"]["median"] for model in (*models.values(), *curve)) / TIME_PADDING
    longest = max(model["latency"]["p95"] for model in (*models.values(), *curve)) * TIME_PADDING

    def x(seconds: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * math.log(seconds / shortest) / math.log(longest / shortest), 1)

    def y(accuracy: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * max(accuracy, 0), 1)

    powers = range(math.floor(math.log10(shortest)), math.ceil(math.log10(longest)))
    times = [time for power in powers for digit in (1, 2, 5) if shortest <= (time := digit * 10.0**power) <= longest]
    best = max(model["accuracy"] for model in models.values())
    plot = {
        "left": LEFT,
        "right": RIGHT,
        "top": TOP,
        "bottom": BOTTOM,
        "x_ticks": [(x(time), milliseconds(time).removesuffix(".0")) for time in times],
        "y_ticks": [(y(share / 4), f"{share / 4:.0%}") for share in range(5)],
        "band": (y(best), y(best - report["margin"])),
        "majority": y(report["majority"]["accuracy"]),
        "curve": [
            {
                "name": f"{point['chunk_threshold']:g}",
                "is_chosen": report["dial"]["is_shown"] and point["chunk_threshold"] == report["dial"]["recommended"],
                "x": x(point["latency"]["median"]),
                "y": y(point["accuracy"]),
            }
            for point in curve
        ],
        "points": [
            {
                "name": KINDS[kind],
                "is_chosen": kind == report["recommendation"],
                "x": x(model["latency"]["median"]),
                "slow_x": x(model["latency"]["p95"]),
                "y": y(model["accuracy"]),
                "interval": [y(end) for end in model["interval"]],
            }
            for kind, model in models.items()
        ],
    }
    return render_page(
        Path(__file__).with_name("comparison.html.jinja"), report=report, plot=plot, tables=tables(report)
    )
