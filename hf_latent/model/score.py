"""`model.score`: the log-probabilities of a given completion, after the latents."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import DynamicCache, GenerationConfig
from transformers.utils import ModelOutput

from .backbone.decoder import IncrementalDecoder, UncachedDecoder
from .backbone.layer_pass import LayerPass
from .backbone.structure import has_only_attention
from .generation.prefix import prompt_mask
from .generation.prompts import check_cue, check_left_padding, check_positions, plan_reply
from .latents.layout import ReplyLayout
from .latents.options import REASONING_OPTIONS, ReasoningOptions
from .latents.rollout import latent_outputs, read_prompt
from .modules import LatentModules
from .readable.rollout import PADDING, ChunkRollout, chunks_of, unpadded
from .readable.scoring import check_thought_ids, score_thoughts, with_cue
from .tensor_ops import log_softmax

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
        thought_ids, thought_logprobs: `[B, N, K]`, the tokens of readable latents, and each one's log-probability
            given the cuts. That is 0 on padding, and -inf for a token that the chunk decoder cannot write.
        cut_logprobs: With `cut_temperature`, likewise for a chunk's going on or ending after each token.
        chunk_losses: With it too, training's `chunk` term at each of those places.
    """

    logprobs: Tensor | None = None
    latent_states: Tensor | None = None
    latent_counts: Tensor | None = None
    is_greedy: Tensor | None = None
    latents: Tensor | None = None
    thought_ids: Tensor | None = None
    thought_logprobs: Tensor | None = None
    cut_logprobs: Tensor | None = None
    chunk_losses: Tensor | None = None


class ScoreMixin(LatentModules):
    def score(
        self,
        input_ids: Tensor,
        completion_ids: Tensor,
        attention_mask: Tensor | None = None,
        completion_mask: Tensor | None = None,
        thought_ids: Tensor | None = None,
        *,
        temperature: float = 1.0,
        **settings: Any,
    ) -> ScoreOutput:
        """One differentiable pass over the prompt, the latents, the cue and a given completion.

        Args:
            input_ids: `[B, P]`, the prompts, padded on the left.
            completion_ids: `[B, T]`, what `generate` would write after them, padded on either side.
            attention_mask: `[B, P]`, 0 on the prompts' padding.
            completion_mask: `[B, T]`, 0 on the completions' padding.
            thought_ids: `[B, N, K]`, a chain of readable latents as `generate` returns it. Without one, the model
                first thinks greedily.
            temperature: That at which the tokens were sampled.
            **settings: `reasoning`, `num_latent_steps`, `latent_iterations`, `halt_threshold`, `chunk_threshold`,
                `cut_temperature`, `latent_exit_threshold` and `latent_hook`, as for `generate`. Their defaults come
                from the config, whose "auto" counts as "latent".

        Returns:
            A `ScoreOutput`, whose `logprobs` are those of `generate`'s logits.
        """
        if not temperature > 0:
            raise ValueError(f"temperature is {temperature}, but must be above 0")
        if settings.get("early_exit") == "skip":
            raise ValueError("score runs tokens at full depth, so it cannot take early_exit='skip'; leave it out")
        if settings.get("reasoning") == "auto":
            raise ValueError("score cannot take reasoning='auto', as no chain is given; choose 'latent' or 'explicit'")
        if self.config.reasoning == "auto":
            settings["reasoning"] = settings.get("reasoning") or "latent"
        options = ReasoningOptions.resolve(self.config, settings)
        if unknown := [name for name in settings if name not in REASONING_OPTIONS]:
            raise TypeError(f"score got {', '.join(unknown)}, which is not a setting of the reasoning or the latents")
        valid = _check_inputs(input_ids, completion_ids, attention_mask, completion_mask)
        check_left_padding(input_ids, attention_mask, self.generation_config.pad_token_id)
        options, layout = plan_reply(self.config, options, input_ids)
        check_cue(self.config, options)
        opener = input_ids.new_tensor(layout.opener).expand(len(input_ids), -1)
        mask = _inferred_mask(input_ids, self.generation_config) if attention_mask is None else attention_mask
        ids, mask = torch.cat([input_ids, opener], dim=1), torch.cat([mask, torch.ones_like(opener)], dim=1)
        if layout.cue_is_returned:
            valid = _without_tags(completion_ids, valid, [*layout.opener, *layout.closer])
        # Real tokens first, so that the padding of a completion is on its right.
        valid, order = valid.sort(dim=1, descending=True, stable=True)
        targets = completion_ids.gather(1, order).masked_fill(~valid, 0)
        if thought_ids is not None and not layout.is_readable:
            raise ValueError("thought_ids is given, but this call has no readable latents; leave it out")
        if layout.is_readable:
            if settings.get("latent_exit_threshold") is not None:
                raise ValueError("readable latents are scored at full depth; leave latent_exit_threshold out")
            options = replace(options, latent_exit_threshold=None)
            completions = unpadded(targets, valid)
            outputs, fields = _through_thoughts(self, options, ids, mask, completions, thought_ids, temperature)
        else:
            _check_length(self, int((mask.sum(1) + valid.sum(1)).max()) + len(layout.hidden_slots()))
            outputs, fields = _through_layout(self, options, layout, ids, mask, targets)
            outputs = outputs[valid.to(outputs.device)]
        logprobs, is_greedy = _score_tokens(self, outputs, targets[valid], temperature)
        positions = (valid.nonzero()[:, 0], order[valid])
        return ScoreOutput(
            logprobs=logprobs.new_zeros(valid.shape).index_put(positions, logprobs),
            is_greedy=is_greedy.new_ones(valid.shape).index_put(positions, is_greedy),
            **fields,
        )


def _check_length(model: LatentModules, length: int) -> None:
    """The last token is never fed."""
    parts, remedy = "the prompt, latents, cue and completion", "shorten the prompt or the completion"
    check_positions(model.config, length - 1, parts, remedy)


def _decoder(model: LatentModules) -> IncrementalDecoder:
    if has_only_attention(model.config) or not torch.is_grad_enabled():
        decoder = IncrementalDecoder(model.runner, DynamicCache(config=model.config))
    else:
        # A recurrent layer overwrites its cached state in place, which ruins the gradient.
        decoder = UncachedDecoder(model.runner)
    decoder.position_limit = model.config.position_limit
    return decoder


def _through_layout(
    model: LatentModules, options: ReasoningOptions, layout: ReplyLayout, ids: Tensor, mask: Tensor, targets: Tensor
) -> tuple[Tensor, dict[str, Tensor]]:
    """The last layer's raw outputs `[B, T, D]` before the `targets`, and the fields about the latents."""
    last = LayerPass(checkpoint=model.checkpoints_layers and torch.is_grad_enabled())
    padding_mask = None if bool(mask.all()) else mask
    rollout = read_prompt(model, _decoder(model), options, layout, ids, padding_mask, targets[:, :-1], last)
    return last.output[:, -targets.shape[1] :], latent_outputs(model, rollout, ids)


def _through_thoughts(
    model: LatentModules,
    options: ReasoningOptions,
    ids: Tensor,
    mask: Tensor,
    completions: list[list[int]],
    thought_ids: Tensor | None,
    temperature: float,
) -> tuple[Tensor, dict[str, Tensor]]:
    """The same for readable latents, whose outputs `[n, D]` are those before the real tokens."""
    prompts, cue = unpadded(ids, mask), model.config.cue_ids
    if thought_ids is None:
        _check_length(model, max(map(len, prompts)) + len(cue) + 1)
        with torch.no_grad():
            thought_ids = ChunkRollout(model, _decoder(model), options, ids, mask).outputs(ids.device)["thought_ids"]
    check_thought_ids(thought_ids := thought_ids.to(model.device), len(ids), model.config.vocab_size)
    rows = zip(prompts, chunks_of(thought_ids), completions, strict=True)
    _check_length(model, max(len(prompt) + len(with_cue(chunks, cue)) + len(end) for prompt, chunks, end in rows))
    found = score_thoughts(model, options, prompts, thought_ids, completions, temperature)
    first = found.decoded.new_zeros((is_first := thought_ids[..., 0] != PADDING).shape)
    if is_first.any():
        scored = _score_tokens(model, found.before_chunks, thought_ids[is_first][:, 0], temperature)[0]
        first = first.masked_scatter(is_first, scored)
    return found.before_completions, {
        "thought_ids": thought_ids,
        "thought_logprobs": torch.cat([first[..., None], found.decoded[..., 1:]], dim=2),
        **found.cuts,
        "latents": found.latents,
        "latent_states": found.latent_states,
        "latent_counts": is_first.sum(1),
    }


def _inferred_mask(ids: Tensor, generation: GenerationConfig) -> Tensor:
    """As in `generate`, the pad token is padding unless it is also an EOS. An unclear batch is refused."""
    if (mask := prompt_mask(ids, None, generation)) is not None:
        return mask
    pad = generation.pad_token_id
    if pad is not None and len((ids == pad).long().cumprod(1).sum(1).unique()) > 1:
        raise ValueError("the prompts seem padded, but the pad token is also the EOS; pass attention_mask")
    return torch.ones_like(ids)


def _score_tokens(model: LatentModules, outputs: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """A chunk at a time, computed again for the gradient, so that the full logits never exist."""

    def score_chunk(outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        logits = model.readout(outputs).to(targets.device)
        logprobs = log_softmax(logits if temperature == 1 else logits.float() / temperature)
        logprobs = logprobs.gather(1, targets[:, None])[:, 0]
        return logprobs, logits.argmax(-1) == targets

    size = max(1, CHUNK_LOGITS // model.config.vocab_size)
    if len(targets) <= size:
        return score_chunk(outputs, targets)
    chunks = zip(outputs.split(size), targets.split(size), strict=True)
    logprobs, is_greedy = zip(*(checkpoint(score_chunk, *chunk, use_reentrant=False) for chunk in chunks), strict=True)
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
        positions = row.nonzero()[: len(tags), 0]
        if ids[positions].tolist() == tags:
            row[positions] = False
    return valid
