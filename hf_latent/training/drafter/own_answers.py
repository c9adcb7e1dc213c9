"""A frozen model's greedy answers to some prompts, with the tokens that it ranked highest at each position.

Writing them is most of the work of training its exits, so each batch is kept in a file and is never written twice.
"""

import hashlib
import json
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import gather_object
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers.utils.logging import tqdm

from ...atomic import replacing
from ...model import LatentForCausalLM
from ...model.checkpoint.weights import ordered_digest
from ...model.text.tokenizer import eos_ids

TOP_TOKENS = 8
# Prompts are sorted by length within this many batches. More rows then add batches, and leave the first ones alone.
SORTED_BATCHES = 4


def own_answers(
    model: LatentForCausalLM, prompts: list[list[int]], folder: Path, batch_size: int, max_new_tokens: int
) -> list[dict[str, Tensor]]:
    """For each prompt, `prompt_ids` `[P]`, and `top_ids` and `top_logprobs` `[T, K]`, whose first column is its answer.

    The ranks share the writing. The rows do not keep their order.
    """
    span = batch_size * SORTED_BATCHES
    ordered = [ids for start in range(0, len(prompts), span) for ids in sorted(prompts[start : start + span], key=len)]
    batches = [ordered[start : start + batch_size] for start in range(0, len(ordered), batch_size)]
    weights, ranks = ordered_digest(model.backbone.state_dict()), PartialState()
    options = model.generation_config.to_json_string()
    keys = (json.dumps([weights, options, max_new_tokens, batch]).encode() for batch in batches)
    paths = [folder / f"{hashlib.sha256(key).hexdigest()[:32]}.safetensors" for key in keys]
    share = list(zip(batches, paths, strict=True))[ranks.process_index :: ranks.num_processes]
    for batch, path in tqdm(share, desc="writing the model's answers", disable=not ranks.is_main_process):
        if not path.exists():
            with replacing(path) as draft:
                save_file(_write(model, batch, max_new_tokens), draft)
    # Another node's cache is out of reach.
    written = dict(gather_object([(path.name, load_file(path)) for _, path in share]))
    eos = torch.tensor(eos_ids(model.generation_config))
    return [row for batch, path in zip(batches, paths, strict=True) for row in _rows(batch, written[path.name], eos)]


def _write(model: LatentForCausalLM, prompts: list[list[int]], max_new_tokens: int) -> dict[str, Tensor]:
    tops: list[Any] = []

    def record(input_ids: Tensor, scores: Tensor) -> Tensor:
        tops.append(scores.log_softmax(-1).topk(TOP_TOKENS))
        # The recorded answer must be the one that is fed, also where two tokens tie.
        return torch.full_like(scores, -torch.inf).scatter_(1, tops[-1].indices[:, :1], 0.0)

    model.generate(
        **model.tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt").to(model.device),
        max_new_tokens=max_new_tokens,
        logits_processor=[record],
        reasoning="explicit",
        early_exit="off",
        do_sample=False,
        num_beams=1,
    )
    logprobs, ids = (torch.stack(column, dim=1).cpu() for column in zip(*tops, strict=True))
    return {"top_ids": ids, "top_logprobs": logprobs}


def _rows(prompts: list[list[int]], written: dict[str, Tensor], eos: Tensor) -> list[dict[str, Tensor]]:
    ends = torch.isin(written["top_ids"][..., 0], eos)
    lengths = (ends.cumsum(1) - ends.long() == 0).sum(1).tolist()
    return [
        {"prompt_ids": torch.tensor(ids)} | {name: values[row, :length] for name, values in written.items()}
        for row, (ids, length) in enumerate(zip(prompts, lengths, strict=True))
    ]
