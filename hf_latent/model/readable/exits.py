"""The exit inside readable latents: after an early layer, a head gives the next chunk's first token and its state.

The later layers are put off, and run for all such latents together at the next one that does not exit. So the cache is
exactly that of full depth, and no layer runs twice.
"""

import torch
from torch import Tensor

from ..backbone.decoder import IncrementalDecoder
from ..backbone.layer_pass import LayerPass
from ..latents.exits import Guess, NextLatentHead, PromptMemory
from ..modules import LatentModules
from .codec import ChunkCodec


def guessed_states(codec: ChunkCodec, guess: Guess) -> Tensor:
    """`[..., D]`, which the decoder takes in place of the states after the final norm."""
    return guess.codes * codec.state_scaler.std + codec.state_scaler.mean


def first_token_logits(head: NextLatentHead, guess: Guess, size: int) -> Tensor:
    """`[..., size + 1]`: for the first `size` tokens of the decoder's vocabulary, and then for any other."""
    return torch.cat([head.tokens(guess.features)[..., :size], guess.ready[..., None]], dim=-1)


class ChunkExit:
    """For one call on `prompts` `[B, P]`.

    Attributes:
        exited: Whether each of the B rows exited at its last latent.
    """

    def __init__(self, model: LatentModules, threshold: float, prompts: Tensor, mask: Tensor | None) -> None:
        assert model.codec is not None and model.latent_exits is not None
        ((self.layer, self.head),) = model.latent_exits.heads().items()
        self.gate, self.threshold, self.codec = model.latent_exits.gate(self.layer), threshold, model.codec
        self.memory = model.latent_exits.read(model.embed(prompts), mask)[self.layer]
        self.ids, self.vocab_size = self.codec.vocabulary[: self.codec.count_tokens()], model.config.vocab_size
        self.exited = [False] * len(prompts)
        # The latents that have run only up to the exit, each with that layer's output.
        self.pending: list[tuple[Tensor, Tensor]] = []

    def feed(
        self, decoder: IncrementalDecoder, latents: Tensor, rows: list[int], may_exit: list[bool]
    ) -> tuple[Tensor, Tensor] | None:
        """Feed the `latents` `[n, 1, D]` of `rows`. None if they all exit.

        Otherwise it returns the final states `[n, any, D]` since the last such pass, and the last layer's raw outputs.
        """
        if not self.pending:
            self.ahead = decoder.fork()
        early = self.ahead.feed(latents, layer_pass=LayerPass(stop_after=lambda layer, _: layer == self.layer))
        self.pending.append((latents, early))
        memory = self.memory if len(rows) == len(self.exited) else PromptMemory(*(x[rows] for x in self.memory))
        self.guess, self.rows = self.head(early, memory), rows
        fires = dict(zip(rows, self.gate.fires(self.guess.features[:, 0], self.threshold).tolist(), strict=True))
        self.exited = [may and fires.get(row, False) for row, may in enumerate(may_exit)]
        if all(self.exited[row] for row in rows):
            return None
        inputs, outputs = (torch.cat(parts, dim=1) for parts in zip(*self.pending, strict=True))
        late, self.pending = LayerPass(first_layer=self.layer + 1, first_input=outputs), []
        states = decoder.feed(inputs, layer_pass=late)
        decoder.cache.layers[: self.layer + 1] = self.ahead.cache.layers[: self.layer + 1]
        return states, late.output

    def replace(self, states: Tensor, logits: Tensor | None, rows: list[int]) -> tuple[Tensor, Tensor]:
        """`states` `[B, D]` and the `logits` `[n, V]` of `rows`, with the head's own for those that exited."""
        exited = [row for row in rows if self.exited[row]]
        guess = Guess(*(x[[*map(self.rows.index, exited)], 0] for x in self.guess))
        own = guess.codes.new_full((len(exited), self.vocab_size), -torch.inf)
        own[:, self.ids] = first_token_logits(self.head, guess, len(self.ids))[:, :-1]
        places, indices = (torch.tensor(x, device=states.device) for x in ([*map(rows.index, exited)], exited))
        logits = own if logits is None else logits.index_copy(0, places.to(logits.device), own.to(logits))
        return states.float().index_copy(0, indices, guessed_states(self.codec, guess).to(states.device)), logits
