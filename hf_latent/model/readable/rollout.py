"""`ChunkRollout`: a batch's way from its prompts through readable latents to the answer, a chunk of each row a pass."""

from collections import deque
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    GenerationConfig,
    LogitsProcessorList,
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from ..backbone.decoder import IncrementalDecoder
from ..backbone.layer_pass import LayerPass
from ..latents.options import ReasoningOptions
from ..modules import LatentModules
from ..text.tokenizer import eos_ids
from .exits import ChunkExit
from .repeats import find_repeats
from .writing import Chain, Choose, ChunkWriter

PADDING = -1
# Some rows of the batch, and the decoder that holds them.
Part = tuple[list[int], IncrementalDecoder]


def sampler(
    temperature: float | None,
    top_k: int | None,
    top_p: float | None,
    min_p: float | None,
    generator: torch.Generator | None = None,
) -> Choose:
    """The options that apply to thoughts. Those that steer a text, such as a penalty, are for the answer alone."""
    warpers = LogitsProcessorList([TemperatureLogitsWarper(float(temperature or 1))])
    warpers += [TopKLogitsWarper(top_k)] if top_k else []
    warpers += [TopPLogitsWarper(top_p)] if top_p is not None and top_p < 1 else []
    warpers += [MinPLogitsWarper(min_p)] if min_p else []
    return lambda logits: warpers(None, logits.float()).softmax(-1).multinomial(1, generator=generator)[:, 0]


class ChunkRollout:
    """Thinks at once. Afterwards `decoder` holds each row up to its cue, and can be continued.

    Attributes:
        chains: What each row thought.
        output: `[B, 1, D]`, the last layer's raw output from which each row's answer begins.
    """

    def __init__(
        self,
        model: LatentModules,
        decoder: IncrementalDecoder,
        options: ReasoningOptions,
        prompts: Tensor,
        mask: Tensor | None,
        generation: GenerationConfig | None = None,
    ) -> None:
        """`prompts` `[B, P]` are padded on the left, and end with any opener. `decoder` may have read their start."""
        assert model.codec is not None
        self.model, choose = model, None
        if generation is not None and generation.do_sample:
            choose = sampler(generation.temperature, generation.top_k, generation.top_p, generation.min_p)
        cuts = options.chunk_threshold, choose, options.cut_temperature
        writer = ChunkWriter(model.codec, lambda ids: model.embed(ids[None])[0], *cuts)
        self.chains = [self._new_chain(prompt, options.num_latent_steps) for prompt in unpadded(prompts, mask)]
        embeds = model.embed(prompts[:, decoder.length :])
        self.state, self.output = _read_prompts(decoder, embeds, prompts, mask)
        self.latents, self.states = [embeds[:, :0]], [self.state[:, None][:, :0]]
        threshold, self.exits = options.latent_exit_threshold, list[list[bool]]()
        self.exit = None if threshold is None else ChunkExit(model, threshold, prompts, mask)
        # The rows that the decoder still holds, and those that wait for the answer with their own part of it.
        self.rows, self.waiting = list(range(len(prompts))), list[Part]()
        while self._goes_on():
            self._set_aside_done_rows(decoder)
            rows = torch.tensor(self.rows, device=self.state.device)
            if self.chains[self.rows[0]].is_done:
                decoder.fork().feed(self.latents[-1][rows])
                continue
            self.latents.append(self._hooked(options, writer, *self._sources(rows)).to(embeds))
            self._feed(decoder, rows)
        self._rejoin(decoder)

    def _sources(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """What the next chunks are written from: the states `[B, D]`, and the logits `[n, V]` of `rows`."""
        if self.exit is None or not any(self.exit.exited):
            return self.state, self.model.readout(self.output[rows])[:, 0]
        has_all_exited = all(self.exit.exited[row] for row in self.rows)
        logits = None if has_all_exited else self.model.readout(self.output[rows])[:, 0]
        return self.exit.replace(self.state, logits, self.rows)

    def _feed(self, decoder: IncrementalDecoder, rows: Tensor) -> None:
        latents, layer_pass = self.latents[-1][rows.to(self.latents[-1].device)], LayerPass()
        if self.exit is None:
            found: tuple[Tensor, Tensor] | None = decoder.feed(latents, layer_pass=layer_pass), layer_pass.output
        else:
            found = self.exit.feed(decoder, latents, self.rows, [chain.is_choosing for chain in self.chains])
        self.exits.append([False] * len(self.chains) if self.exit is None else self.exit.exited)
        if found is not None:
            states, outputs = found
            self.states.append(self.state[:, None].expand(-1, states.shape[1], -1).index_copy(0, rows, states))
            self.state, self.output = self.states[-1][:, -1], self.output.index_copy(0, rows, outputs[:, -1:])

    def _goes_on(self) -> bool:
        """The ranks of a sharded model must all take the same number of passes."""
        thinking = sum(not self.chains[row].is_done for row in self.rows)
        if self.model.is_sharded:
            torch.distributed.all_reduce(total := torch.tensor(thinking, device=self.model.device))
            thinking = int(total)
        return thinking > 0

    def _set_aside_done_rows(self, decoder: IncrementalDecoder) -> None:
        """A few long chains must not drag the whole batch along."""
        done = [row for row in self.rows if self.chains[row].is_done]
        if 0 < len(done) < len(self.rows):
            going = [row for row in self.rows if row not in done]
            self.waiting.append((done, aside := decoder.fork()))
            aside.keep_rows(self._places(done, self.rows))
            decoder.keep_rows(self._places(going, self.rows))
            self.rows = going

    def _rejoin(self, decoder: IncrementalDecoder) -> None:
        """In rounds of pairs, since joining one part at a time would copy the whole cache for each."""
        parts = deque([*self.waiting, (self.rows, decoder)])
        self.waiting.clear()
        while (count := len(parts)) > 1:
            parts.rotate(-(count % 2))
            for _ in range(count // 2):
                parts.append(self._joined(parts.popleft(), parts.popleft()))

    def _joined(self, earlier: Part, later: Part) -> Part:
        """The `later` decoder takes the rows of both."""
        both = sorted(earlier[0] + later[0])
        for rows, decoder in (earlier, later):
            decoder.keep_rows(self._places(both, rows))
        decoder.restore_rows(earlier[1], torch.tensor([row in earlier[0] for row in both]))
        return both, decoder

    def _places(self, rows: Iterable[int], among: list[int]) -> Tensor:
        """The index of each of `rows` in `among`; 0 for one that is not there."""
        places = {row: place for place, row in enumerate(among)}
        return torch.tensor([places.get(row, 0) for row in rows], device=self.model.device)

    def _new_chain(self, prompt: list[int], most: int) -> Chain:
        config = self.model.config
        if config.position_limit is not None:
            most = min(most, config.position_limit - len(prompt) - len(config.cue_ids))
        return Chain(prompt, config.cue_ids, most, eos_ids(self.model.generation_config))

    def _hooked(self, options: ReasoningOptions, writer: ChunkWriter, states: Tensor, logits: Tensor) -> Tensor:
        """The next inputs `[B, 1, D]`. A forced cue is no latent, so the caller's hook does not change it."""
        is_latent = [chain.is_choosing for chain in self.chains]
        fed = writer.write(self.chains, states, logits, self.rows)[:, None]
        if options.latent_hook is None or not any(is_latent):
            return fed
        rows = torch.tensor(is_latent, device=fed.device)[:, None, None]
        return options.hooked(fed, len(self.latents) - 1).where(rows, fed)

    @property
    def added_positions(self) -> list[int]:
        """How many more than the cue's tokens each row has been fed after its prompt. It may be fewer."""
        return [len(chain.chunks) - (0 if chain.ran_out else len(chain.cue)) for chain in self.chains]

    def outputs(self, device: torch.device) -> dict[str, Tensor]:
        """The fields of `generate`'s output, and one for its confidence."""
        ids = pad_chunks([chain.chunks for chain in self.chains]).to(device)
        is_used = ids[..., 0] != PADDING
        latents, states = (
            torch.cat(parts, dim=1)[:, : ids.shape[1]].to(device) * is_used[..., None]
            for parts in (self.latents, self.states)
        )
        exits = torch.tensor(self.exits, dtype=torch.bool, device=device).view(-1, len(ids)).T[:, : ids.shape[1]]
        depths = torch.where(exits, 0 if self.exit is None else self.exit.layer + 1, self.model.runner.depth)
        return {
            "thought_ids": ids,
            "ran_out": torch.tensor([chain.ran_out for chain in self.chains], device=device),
            "weakest_thought": torch.tensor([chain.weakest for chain in self.chains], device=device),
            "latents": latents,
            "latent_states": states,
            "latent_counts": is_used.sum(1),
            "latent_depths": is_used * depths,
        }


def _read_prompts(
    decoder: IncrementalDecoder, embeds: Tensor, prompts: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The state `[B, D]` and the raw output `[B, 1, D]` at the last of `embeds`, the unread part of `prompts`."""
    last = LayerPass()
    if decoder.length or (repeats := find_repeats(unpadded(prompts, mask), prompts.device)) is None:
        return decoder.feed(embeds, None if decoder.length else mask, last)[:, -1], last.output[:, -1:]
    firsts, sources = repeats
    states = decoder.feed(embeds[firsts.to(embeds.device)], None if mask is None else mask[firsts], last)
    decoder.keep_rows(sources)
    return states[sources.to(states.device), -1], last.output[sources.to(last.output.device), -1:]


def unpadded(ids: Tensor, mask: Tensor | None) -> list[list[int]]:
    return ids.tolist() if mask is None else [row[real.bool()].tolist() for row, real in zip(ids, mask, strict=True)]


def pad_chunks(rows: list[list[list[int]]]) -> Tensor:
    """`thought_ids` `[B, N, K]`."""
    width = max((len(chunk) for chunks in rows for chunk in chunks), default=1)
    filled = ([chunk + [PADDING] * (width - len(chunk)) for chunk in chunks] for chunks in rows)
    return pad_sequence([torch.tensor(chunks, dtype=torch.long).view(-1, width) for chunks in filled], True, PADDING)


def chunks_of(thought_ids: Tensor) -> list[list[list[int]]]:
    """The inverse of `pad_chunks`."""
    rows = ([[token for token in chunk if token != PADDING] for chunk in row] for row in thought_ids.tolist())
    return [list(filter(None, chunks)) for chunks in rows]
