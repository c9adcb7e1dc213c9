"""`LatentRollout`: a batch's way from its prompts through the latents to the answer.

It feeds what `Thinking` asks for. `generate`, `score`, unrolled training and `inspect` all run this.
"""

import copy
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from ..backbone.decoder import IncrementalDecoder
from ..backbone.layer_pass import LayerPass
from ..modules import LatentModules
from ..tensor_ops import join
from .exits import ExitGuesses, LatentEarlyExit, LatentExits
from .layout import ReplyLayout
from .options import ReasoningOptions
from .thinking import Thinking

NewPass = Callable[[int], LayerPass | None]


class LatentRollout:
    """Call `think`, then `close`. Afterwards `decoder` holds the whole sequence, and can be continued.

    Attributes:
        latents, states: `[B, N, D]`, the vectors that were fed, and the final hidden states at them. Both are zero
            after a row has halted.
        thinking: Has the `counts` of latents that the rows used.
        start_state: `[B, 1, D]`, the final hidden state at START.
        passes: The `LayerPass` of the prompt, and of each latent that had a forward pass to itself.
    """

    def __init__(
        self, model: LatentModules, decoder: IncrementalDecoder, options: ReasoningOptions, layout: ReplyLayout
    ) -> None:
        self.model, self.decoder, self.options, self.layout = model, decoder, options, layout
        assert model.thinker is not None and model.halt_head is not None
        self.projector, self.halt_head = model.thinker, model.halt_head
        self.passes: list[LayerPass | None] = []
        # For each latent that could exit, from the first, how many layers its rows ran.
        self.exit_depths: list[list[int]] = []

    def think(
        self,
        prompt: Tensor,
        mask: Tensor | None = None,
        new_pass: NewPass = lambda index: None,
        after_latent: Callable[[int], None] = lambda count: None,
        whole_prompt: tuple[Tensor, Tensor | None] | None = None,
    ) -> "LatentRollout":
        """Feed `prompt` `[B, T, D]`, padded on the left and ending with any opener, and take the latent steps.

        `new_pass(0)` gives the options of the prompt's pass, and `new_pass(i)` those of latent i, counted from 1.
        If the decoder has read a part of the prompt already, `whole_prompt` is the ids and mask of all of it.
        """
        opening = join(prompt, prompt, self._embed(self.layout.before_latents))
        padded = None if mask is None else nn.functional.pad(mask, (0, len(self.layout.before_latents)), value=1)
        self.passes = [new_pass(0)]
        self.start_state = self.decoder.feed(opening, padded, self.passes[0])[:, -1:]
        self.thinking = Thinking(self.options, len(prompt), prompt.device)
        self.states = self.start_state[:, :0]
        self.latents = self.states.to(prompt)
        feed, readiness = self._feed_latent, None
        if self.options.parallel_iterations:
            feed = self._feed_all_latents
        elif self.options.latent_exit_threshold is not None and self._exits.predicts_latents:
            if whole_prompt is not None:
                prompt, mask = self.model.embed(whole_prompt[0]), whole_prompt[1]
            self.memories, feed = self._exits.read(prompt, mask), self._feed_ahead
        while any(going := self._advance(readiness)):
            readiness = feed(self.thinking.step, all(going), new_pass)
            after_latent(self.thinking.step)
        # The last latents are fed together with END and the cue, which saves a pass.
        self.num_pending = self.latents.shape[1] - self.states.shape[1]
        return self

    def _advance(self, readiness: Tensor | None) -> list[bool]:
        """Which rows take another latent, as far as the host may know."""
        was_at_limit = self.thinking.is_at_limit
        goes_on = self.thinking.advance(None if readiness is None else readiness[:, 0]).goes_on
        if was_at_limit or readiness is None or self.options.halt_threshold is None:
            return [not was_at_limit]
        # Neither may branch on the answer, so both act as if some rows had halted and some had not.
        return [True, False] if self.decoder.is_static or self.model.is_sharded else goes_on.tolist()

    @property
    def _exits(self) -> LatentExits:
        assert self.model.latent_exits is not None
        return self.model.latent_exits

    def _add_latents(self, latents: Tensor) -> Tensor:
        latents = self.options.hooked(latents.to(self.latents), self.latents.shape[1])
        self.latents = torch.cat([self.latents, latents], dim=1)
        return latents

    def _feed_pending(self, layer_pass: LayerPass | None) -> None:
        states = self.decoder.feed(self.latents[:, self.states.shape[1] :], layer_pass=layer_pass)
        self.states = torch.cat([self.states, states], dim=1)

    def _feed_latent(self, count: int, is_for_all: bool, new_pass: NewPass) -> Tensor | None:
        """Make latent `count` and feed it, to all rows or to some. Return the readiness `[B, 1]`, if halting asks."""
        options, is_last = self.options, self.thinking.is_at_limit
        state = self.states[:, -1:] if count > 1 else self.start_state
        if is_last and is_for_all:
            self._add_latents(self.projector(state))
            return None
        before, layer_pass = None if is_for_all else self.decoder.fork(), new_pass(count)
        if options.latent_exit_threshold is not None and not is_last:
            layer_pass = layer_pass or LayerPass()
            layer_pass.exits = LatentEarlyExit(
                self._exits, len(state), self.model.runner.depth, options.latent_exit_threshold
            )
        self.passes.append(layer_pass)
        if options.latent_hook is None:
            latent, state = self.decoder.feed_latent(self.projector, state, layer_pass)
            self.latents, self.states = torch.cat([self.latents, latent], 1), torch.cat([self.states, state], 1)
        else:
            self._add_latents(self.projector(state))
            self._feed_pending(layer_pass)
        if layer_pass is not None and isinstance(layer_pass.exits, LatentEarlyExit):
            self.exit_depths.append(layer_pass.exits.depths)
        if before is not None:
            self.decoder.restore_rows(before, ~self.thinking.goes_on)
        return None if options.halt_threshold is None else self.halt_head(self.states[:, -1:]).sigmoid()

    def _feed_all_latents(self, count: int, is_for_all: bool, new_pass: NewPass) -> Tensor | None:
        """Parallel latents never halt, so the first step makes them all."""
        states = None
        for iteration in range(self.options.parallel_iterations if count == 1 else 0):
            if iteration:
                states = self.decoder.fork().feed(self.latents, layer_pass=new_pass(iteration))
            self.latents = self.latents[:, :0]
            self._add_latents(self.projector(parallel_inputs(self.options, self.start_state, states)))
        return None

    def _feed_ahead(self, count: int, is_for_all: bool, new_pass: NewPass) -> Tensor | None:
        """While every row exits, a fork runs only the first layers, and the latents wait to be fed together."""
        if not is_for_all and self.states.shape[1] < count - 1:
            self._feed_pending(new_pass(count - 1))
        self.upcoming: Tensor = self.projector(self.start_state) if count == 1 else self.upcoming
        latent, is_last = self._add_latents(self.upcoming), self.thinking.is_at_limit
        if is_last and is_for_all:
            return None
        assert self.options.latent_exit_threshold is not None
        new_guesses = partial(
            ExitGuesses, self._exits, self.memories, self.model.runner.depth, self.options.latent_exit_threshold
        )
        guesses, at_full_depth = new_guesses(), None
        if is_for_all:
            if self.states.shape[1] == count - 1:
                self.ahead, self.reach = self.decoder.fork(), max(self.memories) + 1
            self.ahead.feed(latent, layer_pass=(shallow := guesses.watching(new_pass(count), stop_by=self.reach)))
            # The fork's cache is complete only as deep as its last pass went.
            self.reach = shallow.depth
        if not guesses.all_exited:
            guesses, before = new_guesses(), self.decoder.fork()
            self._feed_pending(new_pass(count) if is_last else guesses.watching(new_pass(count)))
            if not is_for_all:
                self.decoder.restore_rows(before, ~self.thinking.goes_on)
            at_full_depth = self.projector(self.states[:, -1:]), self.halt_head(self.states[:, -1:]).sigmoid()
        self.exit_depths.append(guesses.depths)
        self.upcoming, readiness = guesses.results(self.projector, at_full_depth)
        return readiness

    def close(self, ids: Tensor, mask: Tensor | None = None, layer_pass: LayerPass | None = None) -> Tensor:
        """Feed the pending latents, END, the cue, and `ids` `[B, T]`, padded on the right. Return the final states."""
        pending = self.latents[:, self.states.shape[1] :]
        embeds = join(self.latents, pending, self.embed_closing(ids))
        hidden = self.decoder.feed(embeds, None if mask is None else self.closing_mask(mask), layer_pass)
        self.states = torch.cat([self.states, hidden[:, : self.num_pending]], dim=1)
        self.closing_pass = layer_pass
        if self.options.halt_threshold is not None:
            missing = self.options.num_latent_steps - self.latents.shape[1]
            self.latents, self.states = (
                nn.functional.pad(x, (0, 0, 0, missing)).to(self.counts.device) * self._used()[..., None]
                for x in (self.latents, self.states)
            )
        if self.options.needs_last_state:
            self.thinking.reconsider(self.halt_head(self.states).sigmoid())
        return hidden

    def embed_closing(self, ids: Tensor) -> Tensor:
        """The vectors of END, the cue and `ids` `[B, T]`."""
        embeds = self.model.embed(ids)
        return join(embeds, self._embed(self.layout.after_latents), embeds)

    def closing_mask(self, mask: Tensor) -> Tensor:
        """The mask of all that `close` feeds, from that of its `ids`."""
        return nn.functional.pad(mask, (self.num_pending + len(self.layout.after_latents), 0), value=1)

    def fork(self) -> "LatentRollout":
        fork = copy.copy(self)
        fork.decoder = self.decoder.fork()
        return fork

    def _embed(self, slots: list[int]) -> Tensor:
        return self.projector.embed_slots(
            self.model.runner, torch.tensor([slots]).to(self.model.device, non_blocking=True)
        )

    @property
    def counts(self) -> Tensor:
        return self.thinking.counts

    def _used(self) -> Tensor:
        return torch.arange(self.options.num_latent_steps, device=self.counts.device) < self.counts[:, None]

    def depths(self) -> Tensor:
        """`[B, N]`, how many layers each latent ran; 0 after a row has halted."""
        depths = self.counts.new_full((len(self.counts), self.options.num_latent_steps), self.model.runner.depth)
        for step, rows in enumerate(self.exit_depths):
            depths[:, step] = depths.new_tensor(rows)
        return depths * self._used()

    def layer_outputs(self) -> Tensor:
        """`[B, 1 + N, D]`, the last layer's raw outputs at START and at the latents. Every pass needs a `LayerPass`."""
        assert self.closing_pass is not None
        outputs = [layer_pass.output[:, -1:] for layer_pass in self.passes if layer_pass is not None]
        return torch.cat([*outputs, self.closing_pass.output[:, : self.num_pending]], dim=1)


def parallel_inputs(options: ReasoningOptions, start_state: Tensor, latent_states: Tensor | None) -> Tensor:
    """The states `[B, N, D]` from which a Jacobi iteration makes all latents.

    `start_state` `[B, 1, D]` is the state at START, and `latent_states` are those of the previous iteration.
    """
    if latent_states is None:
        return start_state.expand(-1, options.num_latent_steps, -1)
    return torch.cat([start_state, latent_states[:, :-1]], dim=1)


def read_prompt(
    model: LatentModules,
    decoder: IncrementalDecoder,
    options: ReasoningOptions,
    layout: ReplyLayout,
    ids: Tensor,
    mask: Tensor | None,
    given: Tensor,
    layer_pass: LayerPass,
    whole_prompt: tuple[Tensor, Tensor | None] | None = None,
) -> LatentRollout | None:
    """Feed prompts `[B, P]` that end with any opener, the rest of `layout`, and then the tokens `given` `[B, T]`.

    `layer_pass` is for the last pass, and its `checkpoint` for all. A layout without latents has no rollout.
    """
    if layout.has_latents:
        rollout = LatentRollout(model, decoder, options, layout)
        rollout.think(
            model.embed(ids),
            mask,
            lambda _: LayerPass(checkpoint=True) if layer_pass.checkpoint else None,
            whole_prompt=whole_prompt,
        )
        rollout.close(given, layer_pass=layer_pass)
        return rollout
    tail = torch.cat([ids.new_tensor(layout.hidden_slots()).expand(len(ids), -1), given], dim=1)
    mask = None if mask is None else nn.functional.pad(mask, (0, tail.shape[1]), value=1)
    decoder.feed(model.embed(torch.cat([ids, tail], dim=1)), mask, layer_pass)
    return None


def latent_outputs(model: LatentModules, rollout: LatentRollout | None, ids: Tensor) -> dict[str, Tensor]:
    """The fields that the outputs of `generate` and `score` share, for a batch of `ids`."""
    if rollout is None:
        nothing = model.get_input_embeddings()(ids[:, :0])
        return {"latents": nothing, "latent_states": nothing, "latent_counts": ids.new_zeros(len(ids))}
    latents, states = rollout.latents.to(ids.device), rollout.states.to(ids.device)
    return {"latents": latents, "latent_states": states, "latent_counts": rollout.counts}
