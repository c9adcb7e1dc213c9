"""What a person reads while a run goes on: a short line per report, its cost, and its accuracy so far.

Trackers and the saved state get every diagnostic.
"""

import math
import sys
import time
from collections.abc import Callable
from typing import Any

import psutil
import torch
from tqdm.auto import tqdm
from transformers import (
    PrinterCallback,
    ProgressCallback,
    Trainer,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)

# The first update is slow, and the next eight hold one of each kind that teacher forcing makes by default.
TIMED_UPDATES = 8
ACCURACY_REPORTS, MIN_REPORT_INTERVAL, REPORTED_ROWS = 10, 5, 100
TIMING = ("_runtime", "_per_second", "_preparation_time", "_generated_rows")


def log_line(logs: dict[str, Any], state: TrainerState) -> str:
    """The total and the terms of a training report, the results of an evaluation, or the run's duration."""
    if "train_runtime" in logs and "train_loss" in logs:
        return f"finished at update {state.global_step} in {logs['train_runtime']:,.0f} s"
    if "loss" in logs:
        shown = {"loss": logs["loss"]} | {name[5:]: value for name, value in logs.items() if name.startswith("loss/")}
        shown |= {name: value for name, value in logs.items() if name in ("draft_accuracy", "reward", "latents")}
        shown |= {name[6:]: value for name, value in logs.items() if name == "chunk/tokens_per_latent"}
    else:
        shown = {name: value for name, value in logs.items() if name != "epoch" and not name.endswith(TIMING)}
    parts = [f"{name} {_number(name, value)}" for name, value in shown.items()]
    return "  ".join([f"{state.global_step}/{state.max_steps}", *parts])


def _number(name: str, value: Any) -> str:
    if not isinstance(value, float):
        return repr(value)
    return f"{value:.1%}" if name.endswith("accuracy") else f"{value:.3f}"


class ShortPrinter(PrinterCallback):
    def on_log(
        self, args: TrainingArguments, state: TrainerState, *_: object, logs: dict[str, Any], **others: object
    ) -> None:
        if state.is_local_process_zero and logs:
            print(log_line(logs, state), flush=True)


class ShortProgress(ProgressCallback):
    def on_log(
        self, args: TrainingArguments, state: TrainerState, *_: object, logs: dict[str, Any], **others: object
    ) -> None:
        if state.is_world_process_zero and logs:
            (print if self.training_bar is None else self.training_bar.write)(log_line(logs, state))


def shorten_log(trainer: Trainer) -> None:
    """Replace the stock callbacks that print every logged value. A notebook's table stays."""
    short = {PrinterCallback: ShortPrinter, ProgressCallback: ShortProgress}
    callbacks = trainer.callback_handler.callbacks
    callbacks[:] = [short[type(callback)]() if type(callback) in short else callback for callback in callbacks]


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def peak_memory(device: torch.device) -> str:
    """That of this process so far, beside what the device has."""
    if device.type == "cuda":
        peak, total = torch.cuda.max_memory_reserved(device), torch.cuda.get_device_properties(device).total_memory
        return f"{peak / 1e9:.1f} of the GPU's {total / 1e9:.0f} GB"
    if sys.platform == "win32":
        peak = psutil.Process().memory_info().peak_wset
    else:
        import resource

        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return f"{peak / 1e9:.1f} of {psutil.virtual_memory().total / 1e9:.0f} GB of RAM"


class Forecast(TrainerCallback):
    """Times the updates, and prints the forecast once. `seconds` leaves out evaluating and saving."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.describe: Callable[[float, int, int], str] = self._describe

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        self.first_times: list[float] = []
        self.restart(args, state, control)

    def restart(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        self.since = time.perf_counter()

    on_evaluate = on_save = restart

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        elapsed, left = time.perf_counter() - self.since, state.max_steps - state.global_step
        self.seconds += elapsed
        self.restart(args, state, control)
        if len(self.first_times) > TIMED_UPDATES:
            return
        self.first_times.append(elapsed)
        if (len(self.first_times) > TIMED_UPDATES or not left) and state.is_world_process_zero:
            timed = self.first_times[1:] or self.first_times
            each = sum(timed) / len(timed)
            if text := self.describe(each, left, state.max_steps):
                tqdm.write(f"{text} Peak memory so far: {peak_memory(args.device)}.")
                sys.stdout.flush()

    def _describe(self, each: float, left: int, updates: int) -> str:
        return (
            f"Expected time: {duration(self.seconds + each * left)} for {updates:,} updates of {each:.2f} s, with "
            f"{duration(each * left)} left. Answering held-out rows can take as long again."
        )


class AccuracyReports(TrainerCallback):
    """Asks for an evaluation after each tenth of the run. While `is_due`, the trainer scores only a sample."""

    is_on = is_due = False

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        interval = max(math.ceil(state.max_steps / ACCURACY_REPORTS), MIN_REPORT_INTERVAL)
        is_time = state.global_step % interval == 0 and state.global_step < state.max_steps
        if self.is_on and is_time and not control.should_evaluate:
            self.is_due = control.should_evaluate = True

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        self.is_due = False

    on_train_end = on_step_begin
