"""The keys by which a row or a message says that its reply is no target, each with the values that do."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from .records import Ambiguous, normalize_column_name

OFF, ON = "false 0 0.0", "true 1"
ENDINGS = ("finish_reason", "finishreason", "stop_reason", "stopreason", "done_reason")
TOO_SOON = "length max_tokens max_output_tokens model_context_window_exceeded content_filter abort"
CUT_OFF = dict.fromkeys(ENDINGS, TOO_SOON)
# These mean nothing else. On a message, nor do the next.
CERTAIN = CUT_OFF | dict.fromkeys(("loss_weight", "loss_scale", "loss_mask", "kto_tag"), OFF)
ON_MESSAGES = CERTAIN | dict.fromkeys(("weight", "loss", "train", "training", "trainable"), OFF) | {"masked": ON}
# These may as well be the user's data. A `label` of 0 is far more often a class.
POSSIBLE = ON_MESSAGES | dict.fromkeys(("desirable", "accepted", "is_correct"), OFF) | {"label": "false"}
POSSIBLE |= dict.fromkeys(("rejected", "truncated", "is_truncated", "cut_off"), ON) | {"chosen": "false"}
# At any depth, as in a logged response, where it may be about another reply than the row's.
CUT_WITHIN = re.compile(rf"(?i)({'|'.join(ENDINGS)}|incomplete_details)\W+(?:\w+\W+)?(?:{TOO_SOON.replace(' ', '|')})")


def may_mark(name: str) -> bool:
    return normalize_column_name(name) in POSSIBLE


def marks_in(item: Mapping[str, Any], marks: Mapping[str, str]) -> Iterator[str]:
    for key, value in item.items():
        if (values := marks.get(normalize_column_name(str(key)))) and str(value).casefold() in values.split():
            yield key


def why_no_target(certain: Iterator[str], possible: Iterator[str], marked_rows: str) -> str | None:
    """A clause such as "'weight' marks its reply as ...", from the keys that surely mark it, and those that may."""
    key = next(certain, None)
    if key is None and marked_rows != "keep" and (key := next(possible, None)) and marked_rows == "error":
        raise Ambiguous(
            f"{key!r} may mark this reply as no target, or be data of its own; pass marked_rows='skip' to leave such "
            "replies out, or marked_rows='keep' to train on them"
        )
    is_cut = key and normalize_column_name(key) in (*ENDINGS, "incomplete_details", "truncated", "cut_off")
    return key and f"{key!r} marks its reply as {'cut off' if is_cut else 'rejected or untrained'}"
