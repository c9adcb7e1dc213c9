"""Held-out loss and accuracy, split over the ranks so that each row counts once."""

import logging
from collections.abc import Callable, Iterator
from functools import partial
from statistics import fmean
from typing import TYPE_CHECKING, Any

import torch
from accelerate.utils import gather_object
from transformers import EvalPrediction, TrainingArguments

from ...data.summary import sample_rows
from ...evaluation.predicting import Prediction, predict_ids
from ...evaluation.scoring import is_correct
from ...evaluation.verdict import judge_latents
from ...model import LatentForCausalLM
from ...model.text.tokenizer import eos_ids
from ..step.collator import mask_of, pad
from .sharding import reshard

if TYPE_CHECKING:
    from ..trainer import LatentTrainer

logger = logging.getLogger(__name__)

# Enough to tell a drop of 10 points from chance, and quick beside the training.
CHECKED_ROWS = 400
Rows = list[dict[str, Any]]


def _own_batches(rows: Rows, args: TrainingArguments) -> Iterator[tuple[Rows, bool]]:
    """This rank's batches, and whether each counts: a sharded rank that has run out must still take part."""
    size = args.per_device_eval_batch_size
    for start in range(args.process_index * size, len(rows) + args.process_index * size, size * args.world_size):
        yield (batch := rows[start : start + size]) or rows[:1], bool(batch)


def _over_ranks(
    trainer: "LatentTrainer", rows: Rows, work: Callable[[LatentForCausalLM, Rows], list[Any]]
) -> list[Any]:
    results: list[Any] = []
    for batch, counts in _own_batches(rows, trainer.args):
        if counts or trainer.model.is_sharded:
            with trainer.accelerator.autocast():
                result = trainer.model(objective=lambda model, _, batch=batch: work(model, batch))
            results += result if counts else []
    reshard(trainer.model)
    return gather_object(results)


def _answer_loss(trainer: "LatentTrainer", model: LatentForCausalLM, rows: Rows) -> list[tuple[float, int]]:
    """The loss of the tokens that the model generates in its own way of reasoning, and how many there are."""
    encoder, reasoning = trainer.encoder, model.config.reasoning
    eos = eos_ids(model.generation_config)[0]

    def before_answer(steps: list[list[int]]) -> list[int]:
        if reasoning == "explicit":
            return encoder.written_ids(steps)
        if reasoning == "mixed":
            replaced = model.config.num_latent_steps // trainer.args.coconut_latents_per_step
            return [token for piece in encoder.chain_ids(steps)[replaced:] for token in piece] + encoder.cue_ids
        return []

    prompts = [row["prompt_ids"] for row in rows]
    texts = [[*before_answer(row["step_ids"]), *row["answer_ids"], eos] for row in rows]
    inputs = pad(prompts, eos, left=True), pad(texts, eos), mask_of(prompts, left=True), mask_of(texts)
    halt_threshold = model.config.trained_halt_threshold
    logprobs = model.score(*(tensor.to(model.device) for tensor in inputs), halt_threshold=halt_threshold).logprobs
    assert logprobs is not None
    return [(-float(logprobs.sum()), sum(map(len, texts)))]


def generate_answers(
    trainer: "LatentTrainer", rows: Rows, donors: Rows | None = None, **options: Any
) -> list[Prediction]:
    """A prediction for each row's `prompt_ids`, in their order, with no exits, and halting only as it was trained."""
    options.pop("progress", None)
    options |= {"early_exit": "off", "synced_gpus": trainer.model.is_sharded}
    options["halt_threshold"] = trainer.model.config.trained_halt_threshold
    # The engine's thread would run outside the trainer's autocast.
    options["continuous_batching"] = False

    def answer(model: LatentForCausalLM, batch: Rows) -> list[tuple[int, Prediction]]:
        indices = [entry["index"] for entry in batch]
        prompts, given = ([part[index]["prompt_ids"] for index in indices] if part else [] for part in (rows, donors))
        return list(zip(indices, predict_ids(model, trainer.processing_class, prompts, given, **options), strict=True))

    trainer.model.eval()
    with torch.no_grad():
        found = dict(_over_ranks(trainer, [{"index": index} for index in range(len(rows))], answer))
    return [found[index] for index in range(len(rows))]


@torch.no_grad()
def held_out_loss(trainer: "LatentTrainer", rows: Rows) -> float:
    trainer.model.eval()
    losses = _over_ranks(trainer, rows, partial(_answer_loss, trainer))
    return sum(loss for loss, _ in losses) / max(1, sum(count for _, count in losses))


def answer_metrics(trainer: "LatentTrainer", rows: Rows, predictions: list[Prediction]) -> dict[str, float]:
    """The accuracy, and the user's own metrics."""
    answers, references = [prediction.answer for prediction in predictions], [row["completion"] for row in rows]
    metrics = {"accuracy": fmean(map(is_correct, answers, references)), "generated_rows": len(answers)}
    if trainer.compute_metrics is not None:
        inputs = [row["prompt"] for row in rows] if "inputs" in trainer.args.include_for_metrics else None
        metrics |= trainer.compute_metrics(EvalPrediction(predictions=answers, label_ids=references, inputs=inputs))
    return metrics


def _questions(trainer: "LatentTrainer", rows: Rows) -> Rows:
    """The rows that accuracy is measured on. Beside rows with steps, ordinary chats have no one right answer."""
    return (trainer.encoder.plain_replies and [row for row in rows if row["step_ids"]]) or rows


def validate(trainer: "LatentTrainer", rows: Rows) -> dict[str, float]:
    metrics = {"loss": held_out_loss(trainer, rows)}
    if asked := _questions(trainer, rows)[: trainer.args.eval_generation_rows]:
        metrics |= answer_metrics(trainer, asked, generate_answers(trainer, asked))
    return metrics


def report_whether_latents_matter(trainer: "LatentTrainer") -> dict[str, Any] | None:
    """Print and return the verdict on the first held-out set. A failure only warns: the weights may not be saved."""
    rows, limit, model = trainer.eval_dataset, trainer.args.eval_generation_rows, trainer.model
    if rows is None or limit == 0 or model.thinker is None or model.config.reasoning == "explicit":
        return None
    try:
        encoded = trainer.encode(next(iter(rows.values())) if isinstance(rows, dict) else rows)[0]
        asked = _questions(trainer, sample_rows(encoded, CHECKED_ROWS))[: min(limit or CHECKED_ROWS, CHECKED_ROWS)]
        # An untrained model may ramble, and an answer that is far longer than every reference is wrong anyway.
        tokens = None if model.config.reasoning == "mixed" else 2 * max(len(row["answer_ids"]) for row in asked) + 8
        answer = partial(generate_answers, trainer, max_new_tokens=tokens)
        verdict = judge_latents(answer, model.config, asked, is_correct, trainer.args.seed)
    except Exception as error:
        logger.warning("could not test whether the latents matter: %s", error)
        return None
    if trainer.is_world_process_zero():
        print(verdict["text"])
    return verdict
