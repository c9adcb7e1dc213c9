"""New weights void what a checkpoint had measured, so a run ends by measuring it again, as it was asked for."""

from collections.abc import Callable, Iterator
from functools import partial

from ...data.summary import spread
from ...evaluation import calibrate, calibrate_auto, calibrate_errors, predict, record_familiar
from ...evaluation.chunk_thresholds import MEASURED_ROWS, choose_threshold
from ...evaluation.scoring import Scorer, is_correct, load_scorer
from ...model import LatentConfig, LatentForCausalLM
from .rewards import Row, has_answers

FAMILIAR_ROWS = 4000
SCORERS: dict[str, Scorer] = {
    "is_correct": is_correct,
    "has_label": load_scorer("label"),
    "token_f1": load_scorer("f1"),
}


def measure_again(model: LatentForCausalLM, start: LatentConfig, trained: list[Row], held: list[Row]) -> Iterator[str]:
    """Yields a sentence on each. `start` is the config that the run began with."""
    config, rows = model.config, spread(held, MEASURED_ROWS)

    def threshold() -> str:
        found = choose_threshold(partial(predict, model, do_sample=False), rows)
        config.chunk_threshold = found["chunk_threshold"]
        return str(found["text"])

    def speed() -> None:
        asked = start.calibration or {}
        if asked["scorer"] not in SCORERS:
            raise ValueError(f"its scorer {asked['scorer']} is not ours")
        find = calibrate_auto if start.reasoning == "auto" else calibrate
        find(model, held, asked["tolerance"], asked["confidence"], scorer=SCORERS[asked["scorer"]]).apply(config)

    def errors() -> None:
        asked = start.error_bound or {}
        calibrate_errors(model, held, asked["max_error_rate"], asked["confidence"]).apply(config)

    measures: list[tuple[str, object, bool, Callable[[], str | None]]] = [
        ("chunk_threshold", True, True, threshold),
        ("What is familiar", True, False, lambda: record_familiar(model, spread(trained, FAMILIAR_ROWS))),
        ("The calibration", start.calibration, False, speed),
        ("The bound on errors", start.error_bound, True, errors),
    ]
    for what, had, needs_answers, measure in measures:
        try:
            if had and needs_answers and not has_answers(held):
                raise ValueError("there are no held-out answers")
            yield from [measure() or f"{what} was measured again."] if had else ()
        except ValueError as error:
            yield f"{what} could not be measured again: {error}."
