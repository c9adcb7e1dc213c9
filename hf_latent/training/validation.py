"""Held-out loss and accuracy, split over the ranks so that each row counts once."""

from collections.abc import Callable, Iterator
from functools import partial
from statistics import fmean
from typing import Any

import torch
from accelerate.utils import gather_object
from transformers import EvalPrediction

from ..evaluation.controls import noise_hook
from ..evaluation.predicting import Prediction, predict_ids
from ..evaluation.scoring import is_correct
from ..evaluation.summary import summarize
from ..model import LatentForCausalLM
from .collator import mask_of, pad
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
    encoder, reasoning = trainer.encoder, model.config.reasoning.replace("auto", "latent")
    eos = torch.tensor(model.generation_config.eos_token_id).view(-1)[0].item()
    prompts, texts = [row["prompt_ids"] for row in rows], []
    for row in rows:
        replaced = model.config.num_latent_steps // trainer.args.coconut_latents_per_step * (reasoning == "mixed")
        chain = [token for piece in encoder.chain_ids(row["step_ids"])[replaced:] for token in piece]
        opener = encoder.think_open_ids * (reasoning == "explicit")
        texts.append((opener + chain + encoder.cue_ids) * (reasoning != "latent") + row["answer_ids"] + [eos])
    inputs = pad(prompts, eos, left=True), pad(texts, eos), mask_of(prompts, left=True), mask_of(texts)
    halt_threshold = model.config.trained_halt_threshold
    logprobs = model.score(*(tensor.to(model.device) for tensor in inputs), halt_threshold=halt_threshold).logprobs
    assert logprobs is not None
    return [(-float(logprobs.sum()), sum(map(len, texts)))]


def generate_answers(trainer: Any, prompts: list[list[int]], **options: Any) -> list[Prediction]:
    """A prediction for each of `prompts`, in their order, with no exits, and halting only as it was trained."""
    options |= {"early_exit": "off", "synced_gpus": trainer.model.is_sharded}
    options["halt_threshold"] = trainer.model.config.trained_halt_threshold
    # The engine's thread would run outside the trainer's autocast.
    options["continuous_batching"] = False

    def answer(model: LatentForCausalLM, rows: Rows) -> list[tuple[int, Prediction]]:
        predictions = predict_ids(model, trainer.processing_class, [row["ids"] for row in rows], **options)
        return [(row["index"], one) for row, one in zip(rows, predictions, strict=True)]

    trainer.model.eval()
    with torch.no_grad():
        found = dict(_over_ranks(trainer, [{"index": i, "ids": ids} for i, ids in enumerate(prompts)], answer))
    return [found[index] for index in range(len(prompts))]


@torch.no_grad()
def held_out_loss(trainer: Any, rows: Rows) -> float:
    trainer.model.eval()
    losses = _over_ranks(trainer, rows, partial(_answer_loss, trainer))
    return sum(loss for loss, _ in losses) / max(1, sum(count for _, count in losses))


def answer_metrics(trainer: Any, rows: Rows, predictions: list[Prediction]) -> dict[str, float]:
    """The accuracy, and the user's own metrics."""
    answers, references = [one.answer for one in predictions], [row["completion"] for row in rows]
    metrics = {"accuracy": fmean(map(is_correct, answers, references)), "generated_rows": len(answers)}
    if trainer.compute_metrics is not None:
        inputs = [row["prompt"] for row in rows] if "inputs" in trainer.args.include_for_metrics else None
        metrics |= trainer.compute_metrics(EvalPrediction(predictions=answers, label_ids=references, inputs=inputs))
    return metrics


def validate(trainer: Any, rows: Rows) -> dict[str, float]:
    metrics = {"loss": held_out_loss(trainer, rows)}
    if asked := rows[: trainer.args.eval_generation_rows]:
        metrics |= answer_metrics(trainer, asked, generate_answers(trainer, [row["prompt_ids"] for row in asked]))
    return metrics


def check_latents(trainer: Any, rows: Rows) -> dict[str, dict[str, Any]]:
    """A summary of the answers with the latents, with none, and with noise in their place."""
    changes: dict[str, Any] = {"latent": {}, "no_latents": {"num_latent_steps": 0}}
    changes["noise"] = {"latent_hook": noise_hook(trainer.args.seed)}
    # Without its latents a model may ramble. An answer that is far longer than every reference is wrong anyway.
    limit = min(2 * max(len(row["answer_ids"]) for row in rows) + 8, trainer.model.generation_config.max_new_tokens)
    results = {}
    for name, change in changes.items():
        predictions = generate_answers(trainer, [row["prompt_ids"] for row in rows], max_new_tokens=limit, **change)
        scores = [is_correct(one.answer, row["completion"]) for one, row in zip(predictions, rows, strict=True)]
        results[name] = summarize(predictions, scores)
    return results
