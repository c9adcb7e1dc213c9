"""`LatentRollout`: a batch's way from its prompts through the latents to the answer.

`generate`, `score`, unrolled training and `inspect` all run this.
"""

import copy
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from ..backbone.decoder import IncrementalDecoder
from ..backbone.layer_pass import LayerPass
from ..tensor_ops import join
from .exits import ExitGuesses, LatentEarlyExit, PromptMemory
from .layout import ReplyLayout
from .modules import embed_slots
from .options import ReasoningOptions
from .step import LatentStep

if TYPE_CHECKING:
    from ..modeling_latent import LatentForCausalLM


class LatentRollout:
    """Call `think`, then `close`. Afterwards `decoder` holds the whole sequence, and can be continued.

    Attributes:
        latents, states: `[B, N, D]`, the vectors that were fed, and the final hidden states at them. Both are zero
            after a row has halted.
        counts: `[B]`, how many latents each row used.
        start_state: `[B, 1, D]`, the final hidden state at START.
        passes: The `LayerPass` of the prompt, and of each latent that had a forward pass to itself.
    """

    def __init__(
        self, model: "LatentForCausalLM", decoder: IncrementalDecoder, options: ReasoningOptions, layout: ReplyLayout
    ) -> None:
        self.model, self.decoder, self.options, self.layout = model, decoder, options, layout
        self.step = LatentStep(model, options)
        self.passes: list[LayerPass | None] = []
        # The last latents are fed together with END and the cue, which saves a pass.
        self.num_pending = 0
        # For each latent that could exit, from the first, how many layers its rows ran.
        self.exit_depths: list[list[int]] = []

    def think(
        self,
        prompt: Tensor,
        mask: Tensor | None = None,
        new_pass: Callable[[int], LayerPass | None] = lambda index: None,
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
        self.counts = torch.full((len(prompt),), self.options.num_latent_steps, device=prompt.device)
        self.states = self.start_state[:, :0]
        self.latents = self.states.to(prompt)
        if self.step.parallel_iterations:
            self._think_in_parallel(new_pass)
        elif self.options.latent_exit_threshold is not None and self.model.config.latent_training == "teacher_forced":
            if whole_prompt is not None:
                prompt, mask = self.model.embed(whole_prompt[0]), whole_prompt[1]
            assert self.model.latent_exits is not None
            self._think_ahead(new_pass, self.model.latent_exits.read(prompt, mask), self.options.latent_exit_threshold)
        else:
            self._think_in_sequence(new_pass, after_latent)
        self.num_pending = self.latents.shape[1] - self.states.shape[1]
        return self

    def _next_latents(self, states: Tensor, first_step: int) -> Tensor:
        return self.step.hooked(self.step(states).to(self.latents), first_step)

    def _think_in_parallel(self, new_pass: Callable[[int], LayerPass | None]) -> None:
        states = None
        for iteration in range(self.step.parallel_iterations):
            if iteration:
                states = self.decoder.fork().feed(self.latents, layer_pass=new_pass(iteration))
            self.latents = self._next_latents(self.step.parallel_inputs(self.start_state, states), 0)

    def _think_in_sequence(
        self, new_pass: Callable[[int], LayerPass | None], after_latent: Callable[[int], None]
    ) -> None:
        decoder, options, state = self.decoder, self.options, self.start_state
        latents, states, halted = [self.latents], [self.states], [False]
        for count in range(1, options.num_latent_steps + 1):
            before, is_last = decoder.fork() if any(halted) else None, count == options.num_latent_steps
            if is_last and before is None:
                latents.append(self._next_latents(state, count - 1))
                break
            layer_pass, exits = new_pass(count), None
            if options.latent_exit_threshold is not None and not is_last:
                layer_pass = layer_pass or LayerPass()
                layer_pass.exits = exits = LatentEarlyExit(self.model, len(state), options.latent_exit_threshold)
            self.passes.append(layer_pass)
            if options.latent_hook is None:
                latent, state = decoder.feed_latent(self.step, state, layer_pass)
            else:
                state = decoder.feed(latent := self._next_latents(state, count - 1), layer_pass=layer_pass)
            latents.append(latent)
            states.append(state)
            self.exit_depths += [] if exits is None else [exits.depths]
            after_latent(count)
            if before is not None:
                decoder.restore_rows(before, self.counts < count)
            if options.halt_threshold is not None and all(halted := self._halt(count, self.step.confidence(state))):
                break
        self.latents, self.states = torch.cat(latents, dim=1), torch.cat(states, dim=1)

    def _think_ahead(
        self, new_pass: Callable[[int], LayerPass | None], memories: dict[int, PromptMemory], threshold: float
    ) -> None:
        """While every row exits, a fork runs only the first layers, and the latents wait to be fed together."""
        decoder, total, halted = self.decoder, self.options.num_latent_steps, [False]
        upcoming = self._next_latents(self.start_state, 0) if total else self.latents
        ahead, reach = decoder.fork(), 0

        def feed_pending(layer_pass: LayerPass | None) -> None:
            states = decoder.feed(self.latents[:, self.states.shape[1] :], layer_pass=layer_pass)
            self.states = torch.cat([self.states, states], dim=1)

        for count in range(1, total + 1):
            self.latents = torch.cat([self.latents, upcoming], dim=1)
            if count == total and not any(halted):
                break
            guesses = ExitGuesses(self.model, memories, threshold)
            if self.states.shape[1] == count - 1 and not any(halted):
                ahead, reach = decoder.fork(), max(memories) + 1
            if not any(halted):
                # The fork's cache is complete only as deep as its last pass went.
                ahead.feed(upcoming, layer_pass=(shallow := guesses.watching(new_pass(count), stop_by=reach)))
                reach = shallow.depth
            if guesses.all_exited:
                upcoming, confidence = guesses.results()
            else:
                guesses, before = ExitGuesses(self.model, memories, threshold), decoder.fork()
                feed_pending(guesses.watching(new_pass(count)) if count < total else new_pass(count))
                if any(halted):
                    decoder.restore_rows(before, self.counts < count)
                state = self.states[:, -1:]
                upcoming, confidence = guesses.results((self.step(state), self.step.confidence(state)))
            self.exit_depths.append(guesses.depths)
            if self.options.halt_threshold is not None and all(halted := self._halt(count, confidence)):
                break
            if any(halted) and self.states.shape[1] < count:
                feed_pending(new_pass(count))
            upcoming = self.step.hooked(upcoming.to(self.latents), count) if count < total else upcoming

    def _halt(self, count: int, confidence: Tensor) -> list[bool]:
        """Record who halts at latent `count`, by its `confidence` `[B, 1]`, and return which rows have so far."""
        halts = self.step.halts(confidence[:, 0]).to(self.counts.device)
        self.counts = self.counts.masked_fill(halts & (self.counts > count), count)
        if self.decoder.is_static or self.model.is_sharded:
            # Neither may branch on the answer, so both act as if some rows had halted and some had not.
            return [True, False]
        return (self.counts <= count).tolist()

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
        return embed_slots(self.model, torch.tensor([slots]).to(self.model.device, non_blocking=True))

    def _used(self) -> Tensor:
        return torch.arange(self.options.num_latent_steps, device=self.counts.device) < self.counts[:, None]

    def highest_confidence(self) -> Tensor:
        """`[B]`, the halting head's highest value over each row's latents."""
        confidence = self.step.confidence(self.states).to(self.counts.device)
        return nn.functional.pad(confidence * self._used(), (1, 0)).amax(1)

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


def read_prompt(
    model: "LatentForCausalLM",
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


def latent_outputs(model: "LatentForCausalLM", rollout: LatentRollout | None, ids: Tensor) -> dict[str, Tensor]:
    """The fields that the outputs of `generate` and `score` share, for a batch of `ids`."""
    if rollout is None:
        nothing = model.get_input_embeddings()(ids[:, :0])
        return {"latents": nothing, "latent_states": nothing, "latent_counts": ids.new_zeros(len(ids))}
    latents, states = rollout.latents.to(ids.device), rollout.states.to(ids.device)
    return {"latents": latents, "latent_states": states, "latent_counts": rollout.counts}
