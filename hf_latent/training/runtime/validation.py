"""Held-out loss and accuracy, split over the ranks so that each row counts once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any, TypeVar

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from tqdm.auto import tqdm
from transformers import EvalPrediction

from ...data.encoding import Encoder
from ...data.sentences import training_steps
from ...evaluation.calibration.familiarity import measure_replies
from ...evaluation.controls import Predict
from ...evaluation.predicting import Prediction, predict_ids
from ...evaluation.scoring import is_correct
from ...evaluation.verdict import judge_latents
from ...model import LatentForCausalLM
from ...model.text.tokenizer import eos_ids
from ...model.trust.familiar import ReplyStates
from ..arguments import LatentTrainingArguments
from ..step.sequences import Rows, mask_of, pad
from ..step.states import LatentStates
from .sharding import reshard

# Enough to tell a drop of 10 points from chance, and quick beside the training.
CHECKED_ROWS = 400
Result = TypeVar("Result")


@dataclass
class Validation:
    """Its methods take encoded rows, and every rank must call them."""

    model: LatentForCausalLM
    args: LatentTrainingArguments
    accelerator: Accelerator
    encoder: Encoder
    compute_metrics: Callable[[EvalPrediction], dict[str, float]] | None
    # The training pass over some rows.
    states_of: Callable[[Rows], LatentStates]

    def metrics(
        self, rows: Rows, right_steps: "Callable[[Validation, Rows, list[Prediction]], list[bool]]"
    ) -> dict[str, float]:
        metrics = {"loss": self.loss(rows)}
        if asked := self.questions(rows)[: self.args.eval_generation_rows]:
            metrics |= self.answer_metrics(asked, predictions := self.answers(asked))
            if steps := right_steps(self, asked, predictions):
                metrics["step_accuracy"] = fmean(steps)
        return metrics

    def loss(self, rows: Rows) -> float:
        # This has logits for every position, as training does.
        size = min(self.args.per_device_eval_batch_size, self.args.per_device_train_batch_size)
        losses = self.over_ranks(rows, self._loss_and_tokens, size)
        return sum(loss for loss, _ in losses) / max(1, sum(count for _, count in losses))

    @property
    def _as_trained(self) -> dict[str, Any]:
        halting = self.model.config.trained_halt_threshold
        return {"early_exit": "off", "synced_gpus": self.model.is_sharded, "halt_threshold": halting}

    def answers(self, rows: Rows, donors: Rows | None = None, progress: str = "", **options: Any) -> list[Prediction]:
        """A prediction for each row's `prompt_ids`, in their order, with no exits, and halting only as trained."""
        model = self.model
        options |= self._as_trained
        # The engine's thread would run outside the trainer's autocast.
        options["continuous_batching"] = False

        def answer(indices: Sequence[int]) -> list[tuple[int, Prediction]]:
            prompts, given = (
                [part[index]["prompt_ids"] for index in indices] if part else [] for part in (rows, donors)
            )
            return list(
                zip(indices, predict_ids(model, self.encoder.tokenizer, prompts, given, **options), strict=True)
            )

        found = dict(self.over_ranks(range(len(rows)), answer, label=progress))
        return [found[index] for index in range(len(rows))]

    def answer_metrics(self, rows: Rows, predictions: list[Prediction]) -> dict[str, float]:
        """The accuracy, and the user's own metrics."""
        answers, references = [prediction.answer for prediction in predictions], [row["completion"] for row in rows]
        metrics = {"accuracy": fmean(map(is_correct, answers, references)), "generated_rows": len(answers)}
        if self.compute_metrics is not None:
            inputs = [row["prompt"] for row in rows] if "inputs" in self.args.include_for_metrics else None
            metrics |= self.compute_metrics(EvalPrediction(predictions=answers, label_ids=references, inputs=inputs))
        return metrics

    def written_steps(self, rows: Rows, chains: list[str]) -> list[bool]:
        """Whether each step of each row stands, word for word, in what the model wrote or thought for it."""
        references = ("\n".join(map(self.encoder.tokenizer.decode, row["step_ids"])).splitlines() for row in rows)
        steps = (training_steps([line.strip() for line in lines if line.strip()]) for lines in references)
        return [step in chain for own, chain in zip(steps, chains, strict=True) for step in own]

    def reply_states(self, rows: Rows) -> list[ReplyStates]:
        options = self._as_trained | self._limits(rows)
        del options["max_new_tokens"]
        return self.over_ranks(
            rows, lambda batch: measure_replies(self.model, [row["prompt_ids"] for row in batch], **options)
        )

    def judge_latents(self, rows: Rows) -> dict[str, Any]:
        asked = self.questions(rows)[: min(self.args.eval_generation_rows or CHECKED_ROWS, CHECKED_ROWS)]
        return judge_latents(self.with_short_answers(asked), self.model.config, asked, is_correct, self.args.seed)

    def with_short_answers(self, rows: Rows) -> Predict:
        """An untrained model may ramble, and a reply that is far longer than every reference is wrong anyway."""
        return partial(self.answers, **self._limits(rows))

    def _limits(self, rows: Rows) -> dict[str, Any]:
        longest = max(len(row["answer_ids"]) for row in rows)
        limits = {"max_new_tokens": 2 * longest + 8 if self.model.config.reasoning == "latent" else None}
        if self.model.config.is_readable and all(row["step_ids"] for row in rows):
            longest = max(len(row["written_ids"]) for row in rows)
            limits["num_latent_steps"] = min(self.model.config.num_latent_steps, longest + longest // 4 + 8)
        return limits

    def questions(self, rows: Rows) -> Rows:
        """The rows that accuracy is measured on. Beside rows with steps, ordinary chats have no one right answer."""
        return (self.encoder.plain_replies and [row for row in rows if row["step_ids"]]) or rows

    @torch.no_grad()
    def over_ranks(
        self, items: Sequence[object], work: Callable[[Any], list[Result]], size: int = 0, label: str = ""
    ) -> list[Result]:
        """With a `label` it shows a progress bar. A sharded rank that has run out must still take part."""
        size, rank, results = size or self.args.per_device_eval_batch_size, self.args.process_index, list[Result]()
        self.model.eval()
        starts = range(rank * size, len(items) + rank * size, size * self.args.world_size)
        for start in tqdm(starts, label, leave=False, disable=bool(not label or rank or self.args.disable_tqdm)):
            if (batch := items[start : start + size]) or self.model.is_sharded:
                with self.accelerator.autocast():
                    result = self.model(objective=lambda *_, batch=batch or items[:1]: work(batch))
                results += result if batch else []
        reshard(self.model)
        return gather_object(results)

    def _loss_and_tokens(self, rows: Rows) -> list[tuple[float, int]]:
        """The loss of the tokens that the model generates in its own way of reasoning, and how many there are.

        Readable thoughts count, token by token, so that the loss compares with the chain-only model's.
        """
        model, encoder, eos = self.model, self.encoder, eos_ids(self.model.generation_config)[0]
        settings: dict[str, Any] = {"reasoning": "explicit"} if model.config.is_readable else {}

        def before_answer(row: dict[str, Any]) -> list[int]:
            if model.config.reasoning == "mixed":
                replaced = model.config.num_latent_steps // self.args.coconut_latents_per_step
                return [
                    token for piece in encoder.chain_ids(row["step_ids"])[replaced:] for token in piece
                ] + encoder.cue_ids
            return row["written_ids"] if settings or model.config.reasoning == "explicit" else []

        prompts, texts = (
            [row["prompt_ids"] for row in rows],
            [[*before_answer(row), *row["answer_ids"], eos] for row in rows],
        )
        inputs = pad(prompts, eos, "left"), pad(texts, eos), mask_of(prompts, "left"), mask_of(texts)
        settings |= {"halt_threshold": model.config.trained_halt_threshold}
        logprobs = model.score(*(tensor.to(model.device) for tensor in inputs), **settings).logprobs
        assert logprobs is not None
        return [(-float(logprobs.sum()), sum(map(len, texts)))]
