"""`LlamaCppEngine`: a GGUF export that answers one prompt at a time, and thinks as `generate` does."""

import operator
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoTokenizer
from transformers.utils.logging import tqdm

from ...data.encoding import Encoder
from ...data.tool_calls import show_calls
from ...evaluation.continuous import Written
from ...evaluation.predicting import NEW_TOKENS, Prediction, as_rows, read_prediction
from ...hub.cards import hardware
from ...model.checkpoint.weights import find_file
from ...model.generation.prompts import plan_reply, thinking_is_closed
from ...model.latents.layout import END, START
from ...model.latents.options import ReasoningOptions
from ...model.latents.thinking import Thinking
from ...model.readable.rollout import sampler
from ...model.readable.writing import Chain, Choose
from ...model.text.tokenizer import eos_ids
from ...model.trust.evidence import Assessment, Evidence, assess
from ...model.trust.familiar import distances, state_scale
from ..base import Engine, kind_of
from ..exported import ExportedLatents, read_record
from ..settings import SAMPLING, sampling_of
from .context import Context, Sampling
from .decoding import choose_tokens
from .latents import LatentStep
from .reply import Reply

if TYPE_CHECKING:
    from .grammars import Grammars

MODEL_FILE = "model.gguf"
# The context of a model that names no limit.
UNLIMITED = 2**17
MOST_DRAFTS = 6
SAMPLING_OPTIONS = (*SAMPLING, "do_sample", "repetition_penalty")
OPTIONS = {"reasoning", "num_latent_steps", "halt_threshold", "min_confidence", "chunk_threshold", "latent_hook"}
OPTIONS |= {"max_new_tokens", "prompt_lookup_num_tokens", *SAMPLING_OPTIONS}


class LlamaCppEngine(Engine):
    """Runs what `hf-latent export --form gguf` wrote. It is not for several threads at once.

    Args:
        source: The export's folder or Hub id.
        context_length: The most positions of a prompt, its latents and its answer. By default the checkpoint's.
        threads: By default as many as PyTorch uses.
        gpu_layers: How many layers llama.cpp puts on a GPU; -1 for all.
        reuses_prefix: Keep what a prompt shares with the one before. Off, each answer's time is its own.
        **hub: The Hub's options.
    """

    def __init__(
        self,
        source: str | Path,
        context_length: int | None = None,
        threads: int | None = None,
        gpu_layers: int = 0,
        reuses_prefix: bool = False,
        **hub: Any,
    ) -> None:
        record = read_record(source, hub)
        if record is None or record["form"] != "gguf" or not (path := find_file(str(source), MODEL_FILE, hub)):
            raise ValueError(
                f"{source} is no GGUF export; make one with: hf-latent export CHECKPOINT FOLDER --form gguf"
            )
        self.modules = ExportedLatents(source, hub)
        self.config, self.generation_config = self.modules.config, self.modules.generation_config
        self.tokenizer = AutoTokenizer.from_pretrained(source, config=self.config, trust_remote_code=False, **hub)
        show_calls(self.tokenizer)
        self.encoder, self.eos_ids = Encoder(self.tokenizer, self.config), eos_ids(self.generation_config)
        limit = record["position_limit"]
        self.length = (limit or UNLIMITED) if context_length is None else context_length
        if not 0 < self.length <= (limit or self.length):
            raise ValueError(
                f"context_length is {context_length}, but must be from 1 to this export's limit of {limit}"
            )
        is_exact = record["quantize"] == "f32"
        # Readable latents need the logits beside each state.
        options = record["vector_scale"], threads, gpu_layers, not self.config.is_readable, record.get("overrides")
        self.context = Context(Path(path), is_exact, *options)
        self.context.reserve(1)
        if record["version"] == 1:
            # Such an export has always answered without these.
            self.generation_config.update(repetition_penalty=None, min_p=None, top_k=self.generation_config.top_k or 0)
        self.kind, self.run, self.runs_on = kind_of(self.config), self.modules.run, f"llama.cpp, {record['quantize']}"
        self.hardware = hardware(threads=self.context.threads) + (f", GPU layers: {gpu_layers}" if gpu_layers else "")
        if self.modules.codec is not None:
            from .chunks import ChunkStep
            from .embeddings import Embeddings

            self.embeddings = Embeddings(Path(path), **record["embeddings"])
            self.chunks = ChunkStep(self.modules.codec, self.embeddings)
        self.state_scale = state_scale(self.config)
        # The tokens at the start of the cache.
        self.reuses_prefix, self.cached = reuses_prefix, list[int]()

    @cached_property
    def grammars(self) -> "Grammars":
        from .grammars import Grammars

        return Grammars(self.tokenizer, self.context.vocab_size, self.eos_ids)

    @cached_property
    def step(self) -> LatentStep:
        assert self.modules.thinker is not None and self.modules.halt_head is not None
        return LatentStep(self.modules.thinker, self.modules.halt_head)

    def plan(
        self, prompt: list[int], max_tokens: int | None = None, sampling: Sampling | None = None, **options: Any
    ) -> Reply:
        """Make every refusal before anything runs. `options` are those of `generate` for reasoning and latents."""
        if not prompt or not all(0 <= token < self.context.vocab_size for token in prompt):
            raise ValueError(f"a prompt needs at least one token, and only ids from 0 to {self.context.vocab_size - 1}")
        sampling = sampling or Sampling()
        if not all(0 <= token < self.context.vocab_size for token in sampling.logit_bias):
            raise ValueError(f"logit_bias may have only ids from 0 to {self.context.vocab_size - 1}")
        reasoning, layout = plan_reply(
            self.config, ReasoningOptions.resolve(self.config, options), torch.tensor([prompt])
        )
        if (needed := len(prompt) + len(layout.slots())) > self.length:
            raise ValueError(
                f"the prompt, latents and cue need {needed} positions, but the context has {self.length}; shorten the "
                "prompt"
            )
        if max_tokens is not None and max_tokens < 1:
            raise ValueError(f"the limit on new tokens is {max_tokens}, but must be 1 or more")
        most = min(max_tokens or self.generation_config.max_new_tokens or NEW_TOKENS, self.length + 1 - needed)
        is_at_once = not self.config.cue_ids or thinking_is_closed(self.config, torch.tensor([prompt]))
        drafts = options.get("prompt_lookup_num_tokens", MOST_DRAFTS) if self.context.can_rewind else 0
        return Reply(prompt, reasoning, layout, most, sampling, is_at_once, drafts or 0)

    def write(self, reply: Reply) -> Iterator[int]:
        """Think, and then yield each chosen token. Except under "auto", `context.logits()` are then those for it."""
        for _ in self.think(reply):
            pass
        yield from self.answer(reply)

    def think(self, reply: Reply) -> Iterator[list[int]]:
        """Feed all that comes before the answer. Yields the tokens of each readable latent that is not given up."""
        if reply.options.reasoning != "auto":
            yield from self._take_latents(reply)
            return
        chunks, tokens = list(self._take_latents(reply)), list(self.answer(reply))
        if not reply.options.falls_back((found := self.assess(reply)).confidence) or reply.abandoned.is_set():
            reply.kept = tokens
            yield from chunks
            return
        reply.rejected, reply.discarded_tokens, reply.chain, reply.evidence = found, len(tokens), None, Evidence()
        reply.likeliest.clear()
        self._feed_from_start([*reply.prompt, *reply.layout.opener], True, self.cached)

    def answer(self, reply: Reply) -> Iterator[int]:
        if reply.kept is not None:
            yield from reply.kept
            return
        most = min(reply.max_tokens, self.length + 1 - self.context.position)
        cue = self.config.cue_ids or []
        yield from choose_tokens(self.context, reply, most, cue, self.eos_ids, lambda text: self.grammars.start(text))

    def assess(self, reply: Reply) -> Assessment:
        """Of what has been written so far."""
        return reply.rejected or assess(self.config, reply.options, reply.prompt, reply.evidence)

    def _take_latents(self, reply: Reply) -> Iterator[list[int]]:
        thoughts = reply.options.num_latent_steps * reply.layout.is_readable
        self.context.reserve(
            min(self.length, len(reply.prompt) + len(reply.layout.slots()) + thoughts + reply.max_tokens)
        )
        if reply.layout.is_readable:
            yield from self._write_thoughts(reply)
        else:
            self._read_prompt(reply)
        reply.evidence.latents = len(reply.latents)

    def _state_after(self, inputs: Sequence[int | Tensor], reply: Reply) -> Tensor:
        """`[1, D]`."""
        self.context.feed(inputs, "state")
        state = self.context.state()[None]
        reply.evidence.distances += distances(state, self.state_scale).tolist() if reply.latents else []
        return state

    def _write_thoughts(self, reply: Reply) -> Iterator[list[int]]:
        options, cue, opening = reply.options, reply.layout.cue, [*reply.prompt, *reply.layout.opener]
        choose = _for_thoughts(reply.sampling)
        most = min(options.num_latent_steps, self.length - len(opening) - len(cue))
        chain = reply.chain = Chain(opening, cue, most, self.eos_ids)
        # The last token waits, since asking for its state would run the head on all that is fed with it.
        self._feed_from_start(opening[:-1], False, self.cached if self.reuses_prefix else [])
        pending: list[int | Tensor] = [opening[-1]]
        while chain.is_choosing and not reply.abandoned.is_set():
            state, logits = self._state_after(pending, reply)[0], self.context.live_logits()
            token = int(logits.numpy().argmax() if choose is None else choose(logits[None]))
            chain.chunks.append([])
            chain.add(token, float(logits.log_softmax(0)[token]))
            self.chunks.extend(chain, state.numpy(), options.chunk_threshold, choose)
            latent = self.chunks.encode(chain.close_chunk())
            reply.latents.append(options.hooked(latent[None, None], len(reply.latents))[0, 0])
            pending = [reply.latents[-1]]
            yield chain.chunks[-1]
        self.context.feed([*pending, *chain.forced], "logits")
        found = reply.evidence
        found.thought_tokens, found.weakest_thought, found.ran_out = len(chain.tokens), chain.weakest, chain.ran_out

    def _feed_from_start(self, tokens: list[int], wants_logits: bool, cached: list[int]) -> None:
        """Make the cache hold just `tokens`, given that it starts with `cached`."""
        shared = sum(takewhile(bool, map(operator.eq, cached, tokens)))
        self.context.rewind(min(shared, len(tokens) - wants_logits, self.context.position))
        self.cached = []
        self.context.feed(tokens[self.context.position :], "logits" if wants_logits else None)
        self.cached = tokens

    @torch.inference_mode()
    def _read_prompt(self, reply: Reply) -> None:
        layout, cached = reply.layout, self.cached if self.reuses_prefix else []
        if not layout.has_latents:
            self._feed_from_start([*reply.prompt, *layout.slots()], True, cached)
            return
        self._feed_from_start([*reply.prompt, *layout.opener], False, cached)
        projector, thinking, states = self.modules.thinker, Thinking(reply.options), []
        assert projector is not None
        vectors: dict[int, Tensor] = {START: projector.start, END: projector.end}
        pending = [vectors[START]]
        while pending and thinking.needs_state:
            self.context.feed([pending.pop()], "state")
            states.append(state := self.context.state().numpy())
            if thinking.advance(torch.from_numpy(self.step.readiness(state))).goes_on:
                latent = torch.from_numpy(self.step.latent(state))
                has_hook = reply.options.latent_hook is not None
                pending.append(
                    reply.options.hooked(latent[None, None], len(reply.latents))[0, 0] if has_hook else latent
                )
                reply.latents += pending
        self.context.feed([*pending, *(vectors.get(slot, slot) for slot in layout.after_latents)], "logits")
        if states[1:]:
            reply.evidence.distances += distances(torch.from_numpy(np.stack(states[1:])), self.state_scale).tolist()
        reply.evidence.readiness = float(thinking.readiness)
        reply.evidence.ran_out = reply.options.has_run_out(len(reply.latents), reply.evidence.readiness)

    def default_sampling(self, **options: Any) -> Sampling:
        """From `generate`'s options for sampling, and else from the checkpoint's."""
        values: dict[str, Any] = sampling_of(
            self.generation_config, **{name: options.get(name) for name in SAMPLING_OPTIONS}
        )
        if values["temperature"] < 0:
            raise ValueError(f"temperature is {values['temperature']}, but must be 0 or more")
        return Sampling(**values)

    def predict(
        self, rows: Sequence[str | Mapping[str, Any]], batch_size: int = 16, **options: Any
    ) -> list[Prediction]:
        """Answer each row in turn.

        Args:
            rows, **options: As for `evaluation.predict`. An option that llama.cpp cannot honour is refused.
                Prompt lookup is on unless `prompt_lookup_num_tokens` is 0.
            batch_size: Unused.

        Returns:
            A `Prediction` for each row.
        """
        progress, donors = options.pop("progress", None), self.encoder.prompt_ids(as_rows(options.pop("donors", ())))
        if refused := [name for name, value in options.items() if name not in OPTIONS and value not in (None, "off")]:
            raise ValueError(f"llama.cpp cannot honour {', '.join(refused)}; leave that out, or use the checkpoint")
        limit, sampling = options.pop("max_new_tokens", None), self.default_sampling(**options)
        replies = [self.plan(prompt, limit, sampling, **options) for prompt in self.encoder.prompt_ids(as_rows(rows))]
        for reply, prompt in zip(replies, donors, strict=False):
            list(self._take_latents(donor := self.plan(prompt, **options | {"halt_threshold": None})))
            reply.options = replace(reply.options, latent_hook=donor.latent_at)
        return list(
            map(self._predict, tqdm(replies, desc=progress, leave=False, disable=None) if progress else replies)
        )

    def _predict(self, reply: Reply) -> Prediction:
        start, layout = time.perf_counter(), reply.layout
        chosen = list(self.write(reply))
        seconds, depth = time.perf_counter() - start, self.config.get_text_config().num_hidden_layers
        tokens, count = [*layout.opener, *([] if reply.used_chain else layout.closer), *chosen], len(reply.latents)
        costs, chunks = ([depth] * len(tokens), count, [depth] * count), reply.chain.chunks if reply.chain else None
        written = Written(
            tokens, *costs, reply.evidence.ran_out, self.assess(reply), reply.used_chain, reply.discarded_tokens, chunks
        )
        return read_prediction(written, self.tokenizer, self.config, self.eos_ids, reply.options.reasoning, seconds)


def _for_thoughts(sampling: Sampling) -> Choose | None:
    """As in `generate`, a bias and the penalties are for the answer alone."""
    if sampling.is_greedy:
        return None
    generator = torch.Generator()
    generator.seed() if sampling.seed is None else generator.manual_seed(sampling.seed % 2**63)
    return sampler(sampling.temperature, max(sampling.top_k, 0), sampling.top_p, sampling.min_p, generator)
