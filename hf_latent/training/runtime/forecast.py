"""What a run will cost and how it is doing, early enough to stop it: its time, its memory and its accuracy so far."""

import math
import sys
import time

import psutil
import torch
from tqdm.auto import tqdm
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

# The first update is slow, and the next eight hold one of each kind that teacher forcing makes by default.
TIMED_UPDATES = 8
ACCURACY_REPORTS, MIN_REPORT_INTERVAL, REPORTED_ROWS = 10, 5, 100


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
            tqdm.write(
                f"Expected time: {duration(self.seconds + each * left)} for {state.max_steps:,} updates of "
                f"{each:.2f} s, with {duration(each * left)} left. Peak memory so far: {peak_memory(args.device)}."
            )
            sys.stdout.flush()


class AccuracyReports(TrainerCallback):
    """Asks for an evaluation after each tenth of the run. While `is_due`, the trainer scores only a sample."""

    is_due = False

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        interval = max(math.ceil(state.max_steps / ACCURACY_REPORTS), MIN_REPORT_INTERVAL)
        if state.global_step % interval == 0 and state.global_step < state.max_steps and not control.should_evaluate:
            self.is_due = control.should_evaluate = True

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        self.is_due = False

    on_train_end = on_step_begin
