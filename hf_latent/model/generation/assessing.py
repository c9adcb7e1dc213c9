"""The confidence and the flags of each sequence that stock `generate` returns."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList
from transformers.utils import ModelOutput, logging

from ..configuration_latent import LatentConfig
from ..latents.options import ReasoningOptions
from ..text.tokenizer import eos_ids
from ..trust.evidence import Assessment, Evidence, assess
from ..trust.familiar import distances, state_scale
from .plan import BATCHING_OPTIONS, SPEED_OPTIONS, changed_options

logger = logging.get_logger("transformers.hf_latent")

# Under these, a caller's first logits processor still sees the model's own logits.
KEEP_LOGITS = (BATCHING_OPTIONS - {"suppress_tokens"}) | {*SPEED_OPTIONS, "stop_strings"}
KEEP_LOGITS |= {"return_dict_in_generate", "output_scores"}
# Under these, it sees other logits, or another model's too.
CHANGE_LOGITS = ("prefix_allowed_tokens_fn", "assistant_model", "custom_generate")


class ChosenTokens:
    """Notes the log-probability of each token that a call chooses. Making one adds what that needs to its `kwargs`.

    The stock `output_logits` keeps every step's logits, so it is used only where the options leave no other way.
    """

    def __init__(self, generation: GenerationConfig, kwargs: dict[str, Any]) -> None:
        self.generation, self.steps, self.pending = generation, list[Tensor](), dict[int, Tensor]()
        # A row that a criterion has ended is padded, maybe with the EOS, which it did not choose.
        self.counts_eos = not (generation.stop_strings or kwargs.get("stopping_criteria"))
        if changed_options(generation).keys() - KEEP_LOGITS or any(kwargs.get(name) for name in CHANGE_LOGITS):
            kwargs["output_logits"] = True
            return
        kwargs["logits_processor"] = LogitsProcessorList(
            [_Noting(self.pending), *(kwargs.get("logits_processor") or ())]
        )
        kwargs["stopping_criteria"] = StoppingCriteriaList([*(kwargs.get("stopping_criteria") or ()), self])

    def __call__(self, input_ids: Tensor, scores: object, **_: object) -> Tensor:
        """As a stopping criterion that never stops. Logits at rejected drafts lie past the end, and are dropped."""
        for place, logits in sorted(self.pending.items()):
            if place < input_ids.shape[1]:
                self.steps.append(logits.gather(1, input_ids[:, place, None].to(logits.device))[:, 0])
        self.pending.clear()
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)

    def fill(self, rows: list[Evidence], tokens: Tensor, output: ModelOutput, limits: list[int] | None = None) -> None:
        """Give each of `rows` its new `tokens` `[B, T]` up to its end, or up to its entry in `limits`."""
        steps, generation, sources = self.steps, self.generation, output.get("beam_indices")
        if not steps:
            own = torch.arange(len(tokens), device=tokens.device)[:, None].expand_as(tokens)
            columns = zip(output.get("logits") or (), (own if sources is None else sources).T, tokens.T, strict=False)
            steps = [logits.log_softmax(-1)[source.long(), chosen] for logits, source, chosen in columns]
        # A `custom_generate` may report nothing.
        logprobs = torch.stack(steps, dim=1) if steps else torch.full(tokens.shape, -torch.inf)
        eos, padding = eos_ids(generation), generation.pad_token_id
        for index, (row, ids, values) in enumerate(zip(rows, tokens.tolist(), logprobs.tolist(), strict=True)):
            ids = ids[: limits and limits[index]]
            ends = (at for at, token in enumerate(ids) if token in eos or (token == padding and not self.counts_eos))
            row.tokens, row.logprobs = ids[: next(ends, len(ids)) + self.counts_eos], values


class _Noting:
    def __init__(self, pending: dict[int, Tensor]) -> None:
        self.pending = pending

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        self.pending[input_ids.shape[1]] = scores.log_softmax(-1)
        return scores


def evidence_of_latents(config: LatentConfig, per_row: Mapping[str, Tensor]) -> list[Evidence]:
    """From the fields of `generate`'s output, and any that are named as those of `Evidence` are."""
    columns = {name: per_row[name] for name in ("ran_out", "readiness", "weakest_thought") if name in per_row}
    columns["latents"] = per_row["latent_counts"]
    if (scale := state_scale(config)) is not None and per_row["latent_states"].shape[1]:
        columns["distances"] = distances(per_row["latent_states"], scale)
    if "thought_ids" in per_row:
        columns["thought_tokens"] = (per_row["thought_ids"] >= 0).sum((1, 2))
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    return [Evidence(**dict(zip(columns, row, strict=True))) for row in rows]


def assess_rows(
    config: LatentConfig, options: ReasoningOptions, prompts: list[list[int]] | None, rows: list[Evidence]
) -> list[Assessment]:
    """Each prompt may have several `rows`, as beams or samples."""
    own = (prompts[index * len(prompts) // len(rows)] if prompts else None for index in range(len(rows)))
    return [assess(config, options, prompt, row) for prompt, row in zip(own, rows, strict=True)]


def assessed_fields(found: list[Assessment], rows: list[Evidence], device: torch.device) -> dict[str, Any]:
    confidence, unsure, unfamiliar, reasons = zip(*found, strict=True)
    flags = {"unsure": unsure, "unfamiliar": unfamiliar, "ran_out": [row.ran_out for row in rows]}
    fields = {name: torch.tensor(values, device=device) for name, values in flags.items() if None not in values}
    return fields | {"confidence": torch.tensor(confidence, device=device), "unfamiliar_reasons": list(reasons)}


def warn_of(reasons: list[str], ran_out: bool) -> None:
    """For a caller who gets only the tokens."""
    if ran_out:
        logger.warning("a reply's latents ran out before their end, so its answer is a guess; see the output's ran_out")
    if flagged := list(filter(None, reasons)):
        count = f"{len(flagged)} of {len(reasons)} questions are" if len(reasons) > 1 else "this question is"
        logger.warning("%s unfamiliar, so do not trust the answer: %s", count, flagged[0])
