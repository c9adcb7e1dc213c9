"""The log that a person reads: one short line per report. Trackers and the saved state get every diagnostic."""

from typing import Any

from transformers import PrinterCallback, ProgressCallback, Trainer, TrainerControl, TrainerState, TrainingArguments

TIMING = ("_runtime", "_per_second", "_preparation_time", "_generated_rows")


def log_line(logs: dict[str, Any], state: TrainerState) -> str:
    """The total and the terms of a training report, the results of an evaluation, or the run's duration."""
    if "train_runtime" in logs and "train_loss" in logs:
        return f"finished at update {state.global_step} in {logs['train_runtime']:,.0f} s"
    if "loss" in logs:
        shown = {"loss": logs["loss"]} | {name[5:]: value for name, value in logs.items() if name.startswith("loss/")}
        shown |= {name: value for name, value in logs.items() if name == "draft_accuracy"}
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
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        logs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        if state.is_local_process_zero and logs:
            print(log_line(logs, state), flush=True)


class ShortProgress(ProgressCallback):
    def on_log(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        logs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        if state.is_world_process_zero and logs:
            (print if self.training_bar is None else self.training_bar.write)(log_line(logs, state))


def shorten_log(trainer: Trainer) -> None:
    """Replace the stock callbacks that print every logged value. A notebook's table stays."""
    short = {PrinterCallback: ShortPrinter, ProgressCallback: ShortProgress}
    callbacks = trainer.callback_handler.callbacks
    callbacks[:] = [short[type(callback)]() if type(callback) in short else callback for callback in callbacks]
