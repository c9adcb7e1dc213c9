"""`model.score`: the log-probabilities of a given completion, after the latents."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import DynamicCache, PreTrainedModel
from transformers.utils import ModelOutput

from .backbone import has_only_attention
from .backbone_layers import LastOutputs
from .backbone_stream import Stream, UncachedStream
from .generation_prompts import check_cue, check_left_padding, prepare_reply
from .latent_pass import Settings, read_prompt

CHUNK_LOGITS = 2**26


@dataclass
class ScoreOutput(ModelOutput):
    """What `score` returns.

    Attributes:
        logprobs: `[B, T]`, each completion token's log-probability in fp32, and 0 on padding.
        latent_states: `[B, N, D]`, the hidden state at each latent, and 0 after a row has halted.
        latent_counts: `[B]`, how many latents each row used.
        is_greedy: `[B, T]`, whether greedy decoding would choose the token; true on padding.
        latents: `[B, N, D]`, the vectors that were fed, and 0 after a row has halted.
    """

    logprobs: Tensor | None = None
    latent_states: Tensor | None = None
    latent_counts: Tensor | None = None
    is_greedy: Tensor | None = None
    latents: Tensor | None = None


class ScoreMixin(PreTrainedModel):
    def score(
        self,
        input_ids: Tensor,
        completion_ids: Tensor,
        attention_mask: Tensor | None = None,
        completion_mask: Tensor | None = None,
        **settings: Any,
    ) -> ScoreOutput:
        """One differentiable pass over the prompt, the latents, the cue and a given completion.

        Args:
            input_ids: `[B, P]`, the prompts, padded on the left.
            completion_ids: `[B, T]`, what `generate` would write after them, padded on either side.
            attention_mask: `[B, P]`, 0 on the prompts' padding.
            completion_mask: `[B, T]`, 0 on the completions' padding.
            **settings: `reasoning`, `num_latent_steps`, `latent_iterations`, `halt_threshold`,
                `latent_exit_threshold` and `latent_hook`, as for `generate`. Their defaults come from the config,
                whose "auto" counts as "latent".

        Returns:
            A `ScoreOutput`, whose `logprobs` are those of `generate`'s logits.
        """
        if settings.get("early_exit") == "skip":
            raise ValueError("score runs tokens at full depth, so it cannot take early_exit='skip'; leave it out")
        if settings.get("reasoning") == "auto":
            raise ValueError("score cannot take reasoning='auto', as no chain is given; choose 'latent' or 'explicit'")
        if self.config.reasoning == "auto":
            settings["reasoning"] = settings.get("reasoning") or "latent"
        chosen = Settings.pop_from(settings, self.config)
        if settings:
            raise TypeError(f"score got {', '.join(settings)}, which is not a setting of the reasoning or the latents")
        valid = _check_inputs(input_ids, completion_ids, attention_mask, completion_mask)
        check_left_padding(input_ids, attention_mask, self.generation_config.pad_token_id)
        opener = input_ids.new_tensor(prepare_reply(self.config, chosen, input_ids)).expand(len(input_ids), -1)
        check_cue(self.config, chosen)
        mask = self._inferred_mask(input_ids) if attention_mask is None else attention_mask
        ids, mask = torch.cat([input_ids, opener], dim=1), torch.cat([mask, torch.ones_like(opener)], dim=1)
        if self.config.think_close_ids and chosen.reasoning != "explicit":
            valid = _without_tags(completion_ids, valid, opener[0].tolist() + chosen.cue_ids(self.config))
        # Real tokens first, so that the padding of a completion is on its right.
        valid, order = valid.sort(dim=1, descending=True, stable=True)
        targets = completion_ids.gather(1, order).masked_fill(~valid, 0)
        self._check_length(mask.sum(1) + chosen.hidden_positions(self.config) + valid.sum(1) - 1)

        # A recurrent layer overwrites its cached state in place, which ruins the gradient.
        is_cached = has_only_attention(self.config) or not torch.is_grad_enabled()
        stream = Stream(self.backbone, DynamicCache(config=self.config)) if is_cached else UncachedStream(self.backbone)
        stream.position_limit, last = self.config.position_limit, LastOutputs(targets.shape[1])
        done = read_prompt(self, stream, chosen, ids, None if bool(mask.all()) else mask, targets[:, :-1], last)
        logprobs, is_greedy = self._pick(last.states[valid.to(last.states.device)], targets[valid])
        places = (valid.nonzero()[:, 0], order[valid])
        return ScoreOutput(
            logprobs=logprobs.new_zeros(valid.shape).index_put(places, logprobs),
            latent_states=done.states,
            latent_counts=done.counts,
            is_greedy=is_greedy.new_ones(valid.shape).index_put(places, is_greedy),
            latents=done.latents,
        )

    def _inferred_mask(self, ids: Tensor) -> Tensor:
        """As in `generate`, the pad token is padding unless it is also an EOS. An unclear batch is refused."""
        pad, eos = self.generation_config.pad_token_id, self.generation_config.eos_token_id
        if pad is None:
            return torch.ones_like(ids)
        if pad not in (eos if isinstance(eos, list) else [eos]):
            return (ids != pad).long()
        if len((ids == pad).long().cumprod(1).sum(1).unique()) > 1:
            raise ValueError("the prompts seem padded, but the pad token is also the EOS; pass attention_mask")
        return torch.ones_like(ids)

    def _check_length(self, positions: Tensor) -> None:
        if (limit := self.config.position_limit) is not None and (needed := int(positions.max())) > limit:
            raise ValueError(
                f"the prompt, latents, cue and completion need {needed} positions, but this model's position limit is "
                f"{limit}; shorten the prompt or the completion"
            )

    def _pick(self, states: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """A chunk at a time, computed again for the gradient, so that the full logits never exist."""

        def pick(states: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
            logits = self.readout(states).to(targets.device)
            logprobs = logits.log_softmax(-1, dtype=torch.float32).gather(1, targets[:, None])[:, 0]
            return logprobs, logits.argmax(-1) == targets

        size = max(1, CHUNK_LOGITS // self.config.vocab_size)
        if len(targets) <= size:
            return pick(states, targets)
        chunks = zip(states.split(size), targets.split(size), strict=True)
        logprobs, is_greedy = zip(*(checkpoint(pick, *chunk, use_reentrant=False) for chunk in chunks), strict=True)
        return torch.cat(logprobs), torch.cat(is_greedy)


def _check_inputs(ids: Tensor, completion: Tensor, mask: Tensor | None, completion_mask: Tensor | None) -> Tensor:
    """Return the completions' mask, as booleans."""
    for name, tensor, own_mask in (("input_ids", ids, mask), ("completion_ids", completion, completion_mask)):
        if tensor.ndim != 2 or len(tensor) != len(ids) or not tensor.numel():
            raise ValueError(
                f"{name} has shape {list(tensor.shape)}, but must be [batch, tokens], with the same batch for both "
                "and at least one token"
            )
        if own_mask is not None and own_mask.shape != tensor.shape:
            raise ValueError(f"{name} has shape {list(tensor.shape)}, but its mask has {list(own_mask.shape)}")
    valid = torch.ones_like(completion, dtype=torch.bool) if completion_mask is None else completion_mask.bool()
    if not bool(valid.any()):
        raise ValueError("completion_mask is 0 everywhere, so there is nothing to score")
    return valid


def _without_tags(completion: Tensor, valid: Tensor, tags: list[int]) -> Tensor:
    """`generate` returns a thinking model's tags before its answer. They are fed and not chosen, so they score 0."""
    valid = valid.clone()
    for ids, row in zip(completion, valid, strict=True):
        places = row.nonzero()[: len(tags), 0]
        if ids[places].tolist() == tags:
            row[places] = False
    return valid
