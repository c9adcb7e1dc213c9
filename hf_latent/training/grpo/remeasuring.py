"""New weights void what a checkpoint had measured, so a run ends by measuring it again, as it was asked for."""

from collections.abc import Iterator
from functools import partial

from ...data.summary import spread
from ...evaluation import calibrate, calibrate_auto, calibrate_errors, predict, record_familiar
from ...evaluation.calibration.familiarity import FEWEST_ROWS
from ...evaluation.chunk_thresholds import MEASURED_ROWS, choose_threshold
from ...model import LatentConfig, LatentForCausalLM
from ..setup.familiar import SAMPLED_ROWS
from .rewards import Row, has_answers


def measure_again(model: LatentForCausalLM, start: LatentConfig, trained: list[Row], held: list[Row]) -> Iterator[str]:
    """Yields a sentence on each. `start` is the config that the run began with."""
    speed, errors, config = start.calibration or {}, start.error_bound or {}, model.config
    # A guarantee needs rows that no threshold was chosen on.
    rows, fresh = (held[::2], held[1::2]) if speed or errors else (held, [])
    yield "It was trained further on rewards, by GRPO."
    if has_answers(rows):
        found = choose_threshold(partial(predict, model, do_sample=False), spread(rows, MEASURED_ROWS))
        config.chunk_threshold = found["chunk_threshold"]
        yield found["text"]
    else:
        yield "There are no held-out answers to measure chunk_threshold on, so it stays as it was, untested."
    if len({str(row["prompt"]) for row in trained}) >= FEWEST_ROWS:
        record_familiar(model, spread(trained, SAMPLED_ROWS))
    for name, asked, find, limit in (
        ("calibration", speed, calibrate_auto if start.reasoning == "auto" else calibrate, "tolerance"),
        ("bound on errors", errors, calibrate_errors, "max_error_rate"),
    ):
        try:
            if asked and (asked.get("scorer", "is_correct") != "is_correct" or not has_answers(fresh)):
                raise ValueError("that needs held-out answers, and the default scorer")
            if asked:
                find(model, fresh, asked[limit], asked["confidence"]).apply(config)
                yield f"The {name} was measured again."
        except ValueError as error:
            yield f"The {name} is dropped, so calibrate again: {error}."
