"""Held-out loss and accuracy, split over the ranks so that each row counts once."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor
from transformers import EvalPrediction

from ..evaluation.predicting import predict_ids
from ..evaluation.scoring import is_correct
from ..model import LatentForCausalLM
from .collator import IGNORED
from .losses import token_loss
from .passes import run_passes
from .sharding import reshard

Rows = list[dict[str, Any]]


def _own_batches(rows: Rows, args: Any) -> Iterator[tuple[Rows, bool]]:
    """This rank's batches, and whether each counts: a sharded rank that has run out must still take part."""
    size = args.per_device_eval_batch_size
    for start in range(args.process_index * size, len(rows) + args.process_index * size, size * args.world_size):
        yield (batch := rows[start : start + size]) or rows[:1], bool(batch)


def _over_ranks(trainer: Any, rows: Rows, work: Callable[[LatentForCausalLM, Rows], list[Any]]) -> list[Any]:
    results: list[Any] = []
    for batch, counts in _own_batches(rows, trainer.args):
        if counts or trainer.model.is_sharded:
            with trainer.accelerator.autocast():
                result = trainer.model(objective=lambda model, _, batch=batch: work(model, batch))
            results += result if counts else []
    reshard(trainer.model)
    return gather_object(results)


def _answer_loss(trainer: Any, model: LatentForCausalLM, rows: Rows) -> list[tuple[float, int]]:
    """The loss of the tokens that the model generates in its own way of reasoning, and how many there are."""
    batch: dict[str, Tensor] = trainer._prepare_inputs(trainer.data_collator(rows))
    is_latent = model.config.reasoning == "latent"
    branches = run_passes(model, batch, student=is_latent, teacher=not is_latent).branches.values()
    return [(float(token_loss(model, branch)), int((branch.labels != IGNORED).sum())) for branch in branches]


def _answers(trainer: Any, model: LatentForCausalLM, rows: Rows) -> list[tuple[str, str]]:
    options = {"early_exit": "off", "halt_threshold": None, "synced_gpus": model.is_sharded}
    predictions = predict_ids(model, trainer.processing_class, [row["prompt_ids"] for row in rows], **options)
    return [(prediction.answer, row["completion"]) for prediction, row in zip(predictions, rows, strict=True)]


@torch.no_grad()
def validate(trainer: Any, rows: Rows) -> dict[str, float]:
    trainer.model.eval()
    losses = _over_ranks(trainer, rows, partial(_answer_loss, trainer))
    metrics = {"loss": sum(loss for loss, _ in losses) / max(1, sum(count for _, count in losses))}
    if asked := rows[: trainer.args.eval_generation_rows]:
        answers, references = zip(*_over_ranks(trainer, asked, partial(_answers, trainer)), strict=True)
        metrics["accuracy"] = sum(map(is_correct, answers, references)) / len(answers)
        metrics["generated_rows"] = len(answers)
        if trainer.compute_metrics is not None:
            metrics |= trainer.compute_metrics(EvalPrediction(predictions=list(answers), label_ids=list(references)))
    return metrics
