"""From rows and sampled replies to rewards, by TRL's signature, and from those to advantages."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...data import chat_inputs
from ...data.loading import as_prompts
from ...evaluation import Prediction, is_correct
from .config import LatentGRPOConfig

Row = dict[str, Any]
RewardFunc = Callable[..., Sequence[float | None]]
# Keeps a group whose rewards hardly differ from being scaled without bound.
LEAST_SPREAD = 1e-4


def accuracy_reward(answers: list[str], completion: list[str], **_: object) -> list[float]:
    return [float(is_correct(*pair)) for pair in zip(answers, completion, strict=True)]


def read_rows(rows: Any, needs_answers: bool) -> list[Row]:
    """For a user's own rewards, rows that have a `prompt` keep every column as it is."""
    if hasattr(rows, "take") and not hasattr(rows, "__len__"):
        raise ValueError("LatentGRPOTrainer cannot take a stream; pass a Dataset or a list, such as list(rows.take(n))")
    given = list(rows) if "prompt" in getattr(rows, "column_names", ()) or isinstance(rows, list) else []
    if given and not needs_answers and all(isinstance(row, dict) and "prompt" in row for row in given):
        read = as_prompts([{"prompt": row["prompt"], "tools": row.get("tools")} for row in given])
        if len(read) == len(given):
            return [own | row | {"prompt": own["prompt"]} for own, row in zip(read, given, strict=True)]
    if not has_answers(found := list(as_prompts(rows))) and needs_answers:
        raise ValueError("some rows have no answer for the default reward; give each one, or pass reward_funcs")
    return found


def has_answers(rows: Sequence[Row]) -> bool:
    return bool(rows) and all(isinstance(row.get("completion"), str) for row in rows)


def reward(
    funcs: Sequence[RewardFunc], args: LatentGRPOConfig, rows: list[Row], replies: list[Prediction], **more: object
) -> list[float]:
    """The weighted sum for each reply, or 0 if it was cut off. A function gives None where it does not apply."""
    is_chat = not isinstance(rows[0]["prompt"], str)
    answers, thoughts = [one.answer for one in replies], ["".join(one.thoughts) for one in replies]
    pairs = zip(answers, thoughts, strict=True)
    messages = [[{"role": "assistant", "content": answer, "reasoning_content": chain}] for answer, chain in pairs]
    given: dict[str, Any] = {name: [row.get(name) for row in rows] for name in set().union(*rows) - {"prompt"}}
    given |= {"prompts": [chat_inputs(row)[0] if is_chat else row["prompt"] for row in rows], **more}
    given |= {"completions": messages if is_chat else answers, "completion_ids": [one.token_ids for one in replies]}
    totals = [0.0] * len(rows)
    for func, weight in zip(funcs, args.reward_weights or [1.0] * len(funcs), strict=True):
        values = func(**{"thoughts": thoughts} | given | ({"answers": answers} if func is accuracy_reward else {}))
        numbers = [0.0 if value is None else float(value) for value in values]
        if len(numbers) != len(rows) or not all(map(math.isfinite, numbers)):
            name = getattr(func, "__name__", type(func).__name__)
            raise ValueError(f"the reward function {name} must return a finite number or None for each completion")
        totals = [total + weight * number for total, number in zip(totals, numbers, strict=True)]
    return [0.0 if one.cut_off else total for one, total in zip(replies, totals, strict=True)]


def advantages(rewards: Tensor, latents: Tensor, is_cut_off: Tensor, args: LatentGRPOConfig) -> Tensor:
    """All are `[questions, num_generations]`. A reply that was cut off gets the least of its group."""
    rewards = rewards - args.latent_cost * latents
    rewards = torch.where(is_cut_off, rewards.amin(1, keepdim=True), rewards)
    spread = {"batch": rewards.std(), "group": rewards.std(1, keepdim=True)}.get(args.scale_rewards)
    return (rewards - rewards.mean(1, keepdim=True)) / (1 if spread is None else spread + LEAST_SPREAD)
