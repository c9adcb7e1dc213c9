"""Writing chains a chunk at a time. An engine gives the logits and the state, and feeds the latent that it gets.

vLLM has a form of this without host-device syncs, and llama.cpp one in NumPy. The tests hold both to this one.
"""

from collections.abc import Callable, Collection, Iterable, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from .codec import LONGEST_CHUNK, ChunkCodec
from .history import GUESS, History

# Logits `[n, any]` to the chosen columns `[n]`.
Choose = Callable[[Tensor], Tensor]


class Chain:
    """One reply's thinking, up to the cue. If the model takes `most` latents or ends its text, the cue is forced.

    Attributes:
        chunks: The tokens of each latent that the model chose. They end with the cue, unless it `ran_out`.
        forced: The tokens of the cue that are still to be fed, each by itself.
        weakest: The lowest log-probability of a token that the model chose.
    """

    def __init__(self, prompt: Iterable[int], cue: Sequence[int], most: int, eos_ids: Collection[int]) -> None:
        self.history, self.cue, self.most, self.eos_ids = History(prompt), list(cue), most, eos_ids
        self.chunks: list[list[int]] = []
        self.tokens: list[int] = []
        self.weakest = 0.0
        self.ran_out, self.forced = not most, [] if most else list(cue)

    @property
    def is_choosing(self) -> bool:
        return not self.ran_out and self.tokens[-len(self.cue) :] != self.cue

    @property
    def is_done(self) -> bool:
        return not (self.is_choosing or self.forced)

    @property
    def has_room(self) -> bool:
        """Whether the last chunk may go on."""
        return self.is_choosing and len(self.chunks[-1]) < LONGEST_CHUNK and self.tokens[-1] not in self.eos_ids

    def add(self, token: int, logprob: float) -> None:
        self.weakest = min(self.weakest, logprob)
        self.chunks[-1].append(token)
        self.tokens.append(token)
        self.history.add(token)

    def close_chunk(self) -> list[int]:
        if self.is_choosing and (len(self.chunks) >= self.most or self.tokens[-1] in self.eos_ids):
            self.ran_out, self.forced = True, list(self.cue)
        return self.chunks[-1]


class ChunkWriter:
    """For one call. `embed` takes ids `[n]` to their input vectors, and `choose` samples the decoder's tokens."""

    def __init__(
        self,
        codec: ChunkCodec,
        embed: Callable[[Tensor], Tensor],
        threshold: float,
        choose: Choose | None = None,
        cut_temperature: float | None = None,
    ) -> None:
        self.codec, self.embed, self.threshold, self.cut_temperature = codec, embed, threshold, cut_temperature
        self.choose: Choose = choose or (lambda logits: logits.argmax(-1))
        self.size, self.device = codec.count_tokens(), codec.keys.device
        # The input vector and the features of each token that has come up.
        self.known: dict[int, tuple[Tensor, Tensor]] = {}

    def write(self, chains: Sequence[Chain], states: Tensor, logits: Tensor, rows: Sequence[int]) -> Tensor:
        """The next input `[B, D]` of each chain, from its last state `[B, D]`. One that is done gets any token.

        `logits` `[n, V]` are the LM head's for `rows`, among which are all the chains that are choosing.
        """
        tokens = self.choose(logits)
        logprobs = logits.log_softmax(-1, dtype=torch.float32).gather(1, tokens[:, None])[:, 0]
        first_tokens = dict(zip(rows, zip(tokens.tolist(), logprobs.tolist(), strict=True), strict=True))
        choosing = [row for row, chain in enumerate(chains) if chain.is_choosing]
        fed = [[chain.forced.pop(0) if chain.forced else 0] for chain in chains]
        for row in choosing:
            chains[row].chunks.append([])
            chains[row].add(*first_tokens[row])
        if self.threshold < 1:
            going, features = choosing, self.codec.state_features(states)
            while going := [row for row in going if chains[row].has_room]:
                going = self._add_tokens(chains, going, features)
        for row in choosing:
            fed[row] = chains[row].close_chunk()
        return self.encode(fed)

    def encode(self, chunks: Sequence[list[int]]) -> Tensor:
        """Their latents `[n, D]`."""
        longest = max(map(len, chunks))
        padded = [chunk + chunk[-1:] * (longest - len(chunk)) for chunk in chunks]
        if longest == 1:
            return self._look_up(padded, 0)[:, 0]
        offsets = torch.tensor([len(chunk) - 1 for chunk in chunks], device=self.device)
        return self.codec.encode_padded(self._look_up(padded, 0), self._look_up(padded, 1), offsets)

    def _add_tokens(self, chains: Sequence[Chain], rows: list[int], states: Tensor) -> list[int]:
        """Give a token to those of `rows` whose chunk goes on, and return them. Their chunks are equally long."""
        contexts, matches = zip(*(chains[row].history.context() for row in rows), strict=True)
        chunks, codec = [chains[row].chunks[-1] for row in rows], self.codec
        numbers = [rows, matches, [len(chunks[0]) - 1] * len(rows), [context[GUESS] for context in contexts]]
        indices, match, offset, guess = torch.tensor(numbers, device=self.device)
        features = self._look_up([context + chunk for context, chunk in zip(contexts, chunks, strict=True)], 1)
        context, chunk = features[:, : GUESS + 1], features[:, GUESS + 1 :]
        threshold = self._thresholds(len(rows))
        if not (is_open := codec.gate(context, match, offset).sigmoid() > threshold).any():
            return []
        keyed = (chunk * codec.keys[: chunk.shape[1]]).sum(1)
        choices = codec.decode(F.embedding(indices, states), keyed, context, match, offset, guess, self.size)
        if not len(going := (is_open & (choices.confidence() > threshold)).nonzero()[:, 0]):
            return []
        chosen, rows = (going, self.choose(choices.logits[going])), indices[going].tolist()
        for row, *token in zip(rows, choices.ids[chosen].tolist(), choices.logprobs()[chosen].tolist(), strict=True):
            chains[row].add(*token)
        return rows

    def _thresholds(self, count: int) -> Tensor | float:
        if self.cut_temperature is None:
            return self.threshold
        noise = torch.rand(count, device=self.device).logit() * self.cut_temperature
        return (noise + noise.new_tensor(self.threshold).logit()).sigmoid()

    def _look_up(self, tokens: list[list[int]], part: int) -> Tensor:
        """`[n, T, any]`: the input vectors of `tokens` `[n][T]`, or as `part` 1 their features."""
        if new := sorted({token for row in tokens for token in row if token not in self.known}):
            embeds = self.embed(torch.tensor(new, device=self.device)).float()
            self.known |= zip(new, zip(embeds, self.codec.token_features(embeds), strict=True), strict=True)
        return torch.stack([self.known[token][part] for row in tokens for token in row]).unflatten(0, (len(tokens), -1))
