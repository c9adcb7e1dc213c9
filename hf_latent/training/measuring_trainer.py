"""`MeasuringTrainer`: all that `LatentTrainer` finds out about its model before, during and after a run."""

import logging
import time
from collections.abc import Callable
from dataclasses import asdict
from statistics import fmean
from typing import Any

from transformers.trainer_utils import PredictionOutput, speed_metrics

from ..data.encoding import Encoder, encode_examples
from ..data.loading import as_prompts
from ..data.summary import sample_evenly, spread
from ..evaluation.calibration.familiarity import thinks, with_replies
from ..evaluation.paired import paired_difference
from ..evaluation.predicting import score_all
from ..evaluation.scoring import is_correct
from ..model.trust.familiar import Familiar
from .arguments import LatentTrainingArguments
from .base_trainer import BaseTrainer
from .runtime.progress import REPORTED_ROWS, AccuracyReports
from .runtime.validation import CHECKED_ROWS, Validation
from .setup.familiar import familiar_prompts
from .step.objective import Objective
from .step.sequences import Rows
from .step.states import LatentStates

logger = logging.getLogger(__name__)

Finding = dict[str, Any]
# For the states of familiar questions, and for scoring a checkpoint before and after more training.
MEASURED_ROWS = 100


class MeasuringTrainer(BaseTrainer):
    """A finding is plain JSON with a `text`. Those of the end of a run are about the weights of `measured_step`."""

    args: LatentTrainingArguments
    objective: Objective
    encoder: Encoder
    accuracy_reports: AccuracyReports
    # The training rows that the run has held out, for want of an `eval_dataset`.
    _held_out: Any = None
    findings: Finding | None = None
    latent_check: Finding | None = None
    change: Finding | None = None
    measured_step = 0
    # The score of a model that was trained before this run.
    _start: Any = None

    @property
    def validation(self) -> Validation:
        return Validation(self.model, self.args, self.accelerator, self.encoder, self.compute_metrics, self._states_of)

    def _states_of(self, rows: Rows) -> LatentStates:
        batch = self._prepare_inputs(self.data_collator(rows))
        return self.objective.run_alone(self.model, batch)

    def encode(self, rows: Any) -> tuple[Any, int]:
        """The rows that fit `max_length` as ids, and how many do not."""
        max_length = min(self.args.max_length, self.model.config.position_limit or self.args.max_length)
        most_dropped = 1 if rows is self._held_out else self.args.max_dropped_ratio
        with self.args.main_process_first(desc="tokenizing"):
            return encode_examples(rows, self.encoder, max_length, most_dropped)

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        """Score held-out rows.

        Args:
            eval_dataset: Rows, a dict of sets, or a key of the trainer's own. By default the trainer's own.
            ignore_keys: Unused.
            metric_key_prefix: Begins each metric's name.

        Returns:
            The loss on the generated tokens as `eval_loss`, `eval_accuracy`, the share of the steps that are right as
            `eval_step_accuracy`, and `compute_metrics`'.
        """
        rows = self.eval_dataset if eval_dataset is None else eval_dataset
        rows = self.eval_dataset[rows] if isinstance(rows, str) and isinstance(self.eval_dataset, dict) else rows
        if rows is None:
            raise ValueError("evaluation needs an eval_dataset")
        if isinstance(rows, dict):
            parts = (self.evaluate(part, None, f"{metric_key_prefix}_{name}") for name, part in rows.items())
            return {name: value for metrics in parts for name, value in metrics.items()}
        start, rows = time.time(), self.encode(rows)[0]
        rows = sample_evenly(rows, REPORTED_ROWS) if self.accuracy_reports.is_due else list(rows)
        found = self.validation.metrics(rows, self.objective.method.right_steps)
        metrics = {f"{metric_key_prefix}_{name}": value for name, value in found.items()}
        metrics |= speed_metrics(metric_key_prefix, start, num_samples=len(rows))
        self.log(metrics)
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def predict(self, test_dataset: Any, ignore_keys: Any = None, metric_key_prefix: str = "test") -> PredictionOutput:
        """Generate an answer for each row.

        Args:
            test_dataset: Rows, with or without answers, or bare questions.
            ignore_keys: Unused.
            metric_key_prefix: Begins each metric's name.

        Returns:
            The answers as text. If every row has a reference, also those as `label_ids`, and the metrics of `evaluate`.
        """
        start, rows = time.time(), list(as_prompts(test_dataset))
        predictions = self.validation.answers([{"prompt_ids": ids} for ids in self.encoder.prompt_ids(rows)])
        references, metrics = None, {}
        if all(row.get("completion") is not None for row in rows):
            references = [row["completion"] for row in rows]
            scores = {"loss": self.validation.loss(list(self.encode(test_dataset)[0]))}
            scores |= self.validation.answer_metrics(rows, predictions)
            metrics = {f"{metric_key_prefix}_{name}": value for name, value in scores.items()}
        metrics |= speed_metrics(metric_key_prefix, start, num_samples=len(rows))
        self.control = self.callback_handler.on_predict(self.args, self.state, self.control, metrics)
        return PredictionOutput([prediction.answer for prediction in predictions], references, metrics)

    def _sample_held_out(self, size: int) -> Rows:
        """Encoded rows of the first held-out set, or none."""
        rows = next(iter(self.eval_dataset.values())) if isinstance(self.eval_dataset, dict) else self.eval_dataset
        return [] if rows is None else sample_evenly(self.encode(rows)[0], size)

    def _attempt(self, what: str, measure: Callable[[], Any]) -> Any:
        """Print and return a finding. A failure only warns: nothing is saved yet."""
        try:
            found = measure()
        except Exception as error:
            logger.warning("could not %s: %s", what, error)
            return None
        if found and self.is_world_process_zero():
            print(found["text"], flush=True)
        return found

    def _measure_start(self, is_trained: bool) -> None:
        self.findings = self.latent_check = self.change = self._start = None
        if self.train_dataset is None:
            return
        self.model.config.familiar = asdict(familiar_prompts(self.model.config, self.train_dataset))
        if is_trained and self.args.eval_generation_rows != 0:
            self._start = self._attempt("score the checkpoint before training", self._score)

    def _measure_end(self) -> None:
        method = self.objective.method
        self.findings = self._attempt("finish the run", lambda: method.finish(self.validation, self._sample_held_out))
        if self.args.eval_generation_rows != 0:
            self._attempt("measure the states on familiar questions", self._measure_states)
            self.latent_check = self._attempt("test whether the latents matter", self._check_latents)
            self.change = self._start and self._attempt("score the model after training", self._compare_with_start)
        self.measured_step = self.state.global_step

    def _score(self) -> Finding:
        validation, count = self.validation, min(self.args.eval_generation_rows or MEASURED_ROWS, MEASURED_ROWS)
        held = self._sample_held_out(CHECKED_ROWS)
        rows = spread(validation.questions(held or sample_evenly(self.train_dataset, CHECKED_ROWS)), count)
        scores = score_all(is_correct, validation.with_short_answers(rows)(rows, do_sample=False), rows)
        which = f"{len(rows)} {'held-out' if held else 'training'} rows"
        return {
            "scores": scores,
            "which": which,
            "text": f"Before this run, the model scores {fmean(scores):.1%} on {which}.",
        }

    def _compare_with_start(self) -> Finding:
        before, after = self._start["scores"], self._score()["scores"]
        found = {"before": fmean(before), "after": fmean(after), "rows": len(after)}
        text = f"On {self._start['which']}, this run took the model from {fmean(before):.1%} to {fmean(after):.1%}."
        if paired_difference(after, before).high < 0:
            text += " It got worse: keep the earlier checkpoint, or train again at a lower learning_rate."
        elif fmean(after) < fmean(before):
            text += " It got worse, but by so little that chance could explain it."
        return found | {"text": text}

    def _measure_states(self) -> None:
        config = self.model.config
        if thinks(config) and (familiar := Familiar.of(config)):
            rows = self._sample_held_out(MEASURED_ROWS)
            rows += sample_evenly(self.train_dataset, MEASURED_ROWS - len(rows))
            config.familiar = with_replies(config, familiar, self.validation.reply_states(rows))

    def _check_latents(self) -> Finding | None:
        config = self.model.config
        # Readable latents show what they hold, and the controls would take five times as long as the answers.
        is_wanted = self.eval_dataset is not None and thinks(config) and not config.is_readable
        return self.validation.judge_latents(self._sample_held_out(CHECKED_ROWS)) if is_wanted else None

    def _describe_findings(self, run: dict[str, Any]) -> None:
        """Add to a run's description those that are about the weights as they are now."""
        if self.measured_step != self.state.global_step:
            return
        found = {"findings": self.findings, "verdict": self.latent_check, "change": self.change}
        run |= {name: finding for name, finding in found.items() if finding}
        run["notes"] = [finding["text"] for finding in found.values() if finding]
        if self.latent_check:
            run["metrics"] |= {f"controls/{name}": accuracy for name, accuracy in self.latent_check["accuracy"].items()}
