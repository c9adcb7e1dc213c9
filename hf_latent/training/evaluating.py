"""The trainer's `evaluate` and `predict`, and its closing word on whether the latents matter."""

import logging
import time
from itertools import islice
from typing import Any

from transformers import Trainer
from transformers.trainer_utils import PredictionOutput, speed_metrics

from ..data.loading import as_prompts
from ..evaluation.controls import latents_verdict
from .validation import answer_metrics, check_latents, generate_answers, held_out_loss, validate

logger = logging.getLogger(__name__)

# Enough to tell a drop of 10 points from chance, and quick beside the training.
CHECKED_ROWS = 400


class EvaluatingTrainer(Trainer):
    latent_check: dict[str, dict[str, Any]] | None = None
    latent_check_step = 0

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        """Score held-out rows.

        Args:
            eval_dataset: Rows, a dict of sets, or a key of the trainer's own. By default the trainer's own.
            ignore_keys: Unused.
            metric_key_prefix: Begins each metric's name.

        Returns:
            The loss on the generated tokens as `eval_loss`, the accuracy as `eval_accuracy`, and `compute_metrics`'.
        """
        rows = self.eval_dataset if eval_dataset is None else eval_dataset
        rows = self.eval_dataset[rows] if isinstance(rows, str) and isinstance(self.eval_dataset, dict) else rows
        if rows is None:
            raise ValueError("evaluation needs an eval_dataset")
        if isinstance(rows, dict):
            parts = (self.evaluate(part, None, f"{metric_key_prefix}_{name}") for name, part in rows.items())
            return {name: value for metrics in parts for name, value in metrics.items()}
        start, rows = time.time(), list(self._encode(rows)[0])
        metrics = {f"{metric_key_prefix}_{name}": value for name, value in validate(self, rows).items()}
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
        predictions, references, metrics = generate_answers(self, self.encoder.prompt_ids(rows)), None, {}
        if all(row.get("completion") is not None for row in rows):
            references = [row["completion"] for row in rows]
            scores = {"loss": held_out_loss(self, list(self._encode(test_dataset)[0]))}
            scores |= answer_metrics(self, rows, predictions)
            metrics = {f"{metric_key_prefix}_{name}": value for name, value in scores.items()}
        metrics |= speed_metrics(metric_key_prefix, start, num_samples=len(rows))
        self.control = self.callback_handler.on_predict(self.args, self.state, self.control, metrics)
        return PredictionOutput([one.answer for one in predictions], references, metrics)

    def _say_whether_latents_matter(self) -> None:
        """On the first held-out set. A failure only warns, since the trained weights may not be saved yet."""
        rows, limit = self.eval_dataset, self.args.eval_generation_rows
        if rows is None or limit == 0 or self.model.thinker is None or self.model.config.reasoning == "explicit":
            return
        try:
            encoded = self._encode(next(iter(rows.values())) if isinstance(rows, dict) else rows)[0]
            check = check_latents(self, list(islice(encoded, min(limit or CHECKED_ROWS, CHECKED_ROWS))))
        except Exception as error:
            logger.warning("could not test whether the latents matter: %s", error)
            return
        self.latent_check, self.latent_check_step = check, self.state.global_step
        if self.is_world_process_zero():
            latent, none, noise = (f"{result['accuracy']:.1%}" for result in check.values())
            print(
                f"{check['latent']['rows']} held-out rows score {latent} with the latents, {none} with none and "
                f"{noise} with noise; {latents_verdict(check)}"
            )
