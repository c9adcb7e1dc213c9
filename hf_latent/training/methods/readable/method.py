"""`Readable`: it fits the decoder's vocabulary to the chains, and at the end measures `chunk_threshold`."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ....data.encoding import Encoder
from ....data.summary import extreme_rows, sample_rows, share_with_steps, spread
from ....evaluation.chunk_thresholds import MEASURED_ROWS, THRESHOLDS, choose_threshold
from ....evaluation.predicting import Prediction
from ....model import LatentConfig, LatentForCausalLM
from ....model.configuration_latent import MOST_LATENTS
from ....model.latents.exits import NextLatentHead
from ....model.latents.options import ReasoningOptions
from ...arguments import LatentTrainingArguments
from ...runtime.validation import Validation
from ...step.head_loss import keep_in_graph
from ...step.method import Method, RunRequest, latent_only_drawbacks, latent_only_obstacles
from ...step.scaling import chain_states, fit_scaler
from ...step.sequences import Collator, Rows
from ...step.states import LatentStates, Update
from ...step.terms import LossTerm
from .passes import collate_whole_chains, run_with_chunks
from .prose import is_prose
from .terms import ChunkTokens, EarlyChunks, HeadTokens, PrototypeMatching

SAMPLED_ROWS, EXTREME_ROWS = 4000, 100
# A chain is taken to be endless after this many latents for each token of the longest one in training, and some more.
ENDLESS_FACTOR, ENDLESS_MARGIN = 2, 32
# The default cue gives way to the first of these that no chain holds.
OTHER_CUES = ("Final answer:", "The final answer follows:")
# Token exits that only watch the backbone train on one update in this many. On short rows they cost a quarter of one.
EXIT_INTERVAL = 4
# The usual rate suits weights of this spread. SmolLM2's are four times the size of Pythia's, and so is its best rate.
USUAL_SPREAD, LEAST_RATE_SHARE, MOST_RATE_SHARE = 0.1, 0.2, 4 / 3


class Readable(Method):
    name, thinks = "readable", True
    terms = {"answer": HeadTokens, "chunk": ChunkTokens, "pmps": PrototypeMatching, "latent_exit": EarlyChunks}
    arguments = (*(f"{term}_weight" for term in terms), "teacher_weight", "chunk_threshold", "pmps_delay")
    note = "They are readable, so a chain takes only as many as it needs."

    def __init__(
        self, config: LatentConfig, args: LatentTrainingArguments, request: RunRequest, terms: Mapping[str, LossTerm]
    ) -> None:
        super().__init__(config, args, request, terms)
        # A trained model's exit can learn alone, which leaves its answers at full depth as they are.
        self.trains_only_exit = config.is_readable and terms.keys() == {"latent_exit"}
        if self.trains_only_exit and args.weight_decay:
            raise ValueError("weight_decay would shrink the backbone while only its exit learns; set it to 0")
        if not self.trains_only_exit and (lacking := [name for name in ("answer", "chunk") if name not in terms]):
            raise ValueError(
                f"{lacking[0]}_weight is 0, but must be more: readable latents cannot do without that term"
            )
        if args.chunk_threshold is None and "chunk_threshold" not in request.unset_fields:
            args.chunk_threshold = config.chunk_threshold
        # The chains' tokens, the most frequent first.
        self.tokens: list[int] = []
        self.only_words_merge = False
        self.trained_count = config.num_latent_steps if config.is_readable else 0
        if request.examples is not None or not config.latent_training:
            config.latent_training, config.scales_states = self.name, False
            config.chunk_threshold = config.chunk_threshold if args.chunk_threshold is None else args.chunk_threshold

    @classmethod
    def obstacles(cls, config: LatentConfig, args: LatentTrainingArguments, request: RunRequest) -> list[str]:
        found = {
            "teacher_weight": args.teacher_weight != 1,
            **{name: bool(getattr(args, name)) for name in ("step_decay", "halt_target")},
            "projection_gain": config.projection_gain is not None,
            "halt_threshold": config.halt_threshold != config.trained_halt_threshold and config.calibration is None,
            "a model without a cue": config.cue == "" or config.cue_ids == [],
        }
        return [what for what, is_there in found.items() if is_there] + latent_only_obstacles(config, args, request)

    @classmethod
    def drawbacks(cls, config: LatentConfig, request: RunRequest) -> list[str]:
        return latent_only_drawbacks(config, request) + ["num_latent_steps"] * _has_count(request)

    @classmethod
    def rate_share(cls, request: RunRequest) -> float:
        return min(max(request.weight_spread / USUAL_SPREAD, LEAST_RATE_SHARE), MOST_RATE_SHARE)

    @classmethod
    def defaults(cls, config: LatentConfig, args: LatentTrainingArguments) -> dict[str, object]:
        pmps = {"pmps_weight": 0.1, "pmps_delay": 0.5, "pmps_target": "embeddings"}
        return {"chunk_weight": 0.5, "latent_exit_weight": 0.5, **pmps}

    def fit(self, encoder: Encoder, request: RunRequest) -> list[str]:
        config, notices = self.config, []
        if not (rows := [] if request.examples is None else sample_rows(request.examples, SAMPLED_ROWS)):
            return []
        rows += extreme_rows(request.examples, (encoder.cue.strip(), *OTHER_CUES), EXTREME_ROWS)
        encoded = encoder({name: [row[name] for row in rows] for name in rows[0]})
        chains = [ids[len(encoder.layout.opener) : -len(encoder.cue_ids)] for ids in encoded["written_ids"]]
        if _holds(chains, encoder.cue_ids):
            notices.append(self._change_cue(encoder, chains, "cue" in request.unset_fields))
        counts = Counter(token for chain in chains for token in {*chain, *(config.cue_ids or ())})
        self.tokens = [] if self.trains_only_exit else [token for token, _ in counts.most_common()]
        self.only_words_merge = is_prose(chains)
        if self.only_words_merge:
            notices.append("the chains seldom repeat their patterns, so the model learns to merge only words")
        longest = max(map(len, chains)) if hasattr(request.examples, "__len__") else self.args.max_length
        longest = min(longest, self.args.max_length)
        if _has_count(request) and not self.trained_count:
            notices.append("readable latents take as many as a chain needs, so num_latent_steps has no effect on them")
        config.num_latent_steps = min(MOST_LATENTS, max(self.trained_count, ENDLESS_FACTOR * longest + ENDLESS_MARGIN))
        if share := 1 - share_with_steps(request.examples):
            notices.append(f"{share:.1%} of the rows have no steps, and teach the model to answer such prompts at once")
        return notices

    def _change_cue(self, encoder: Encoder, chains: list[list[int]], is_unset: bool) -> str:
        """Thinking ends at the first cue, so no chain may hold it."""
        config, cue = self.config, encoder.cue
        others = [other + cue[len(cue.rstrip()) :] for other in OTHER_CUES if is_unset and not config.think_close_ids]
        for other, ids in zip(others, encoder.text_ids(others), strict=True):
            if not _holds(chains, ids):
                config.cue, config.cue_ids = other, ids
                return f"some chains hold the cue {cue!r}, which would end their thinking, so the cue is {other!r}"
        raise ValueError(
            f"some chains hold the cue {cue!r}, which would end their thinking; remove it there, or choose another cue"
        )

    @torch.no_grad()
    def start(self, model: LatentForCausalLM, rows: Any, collator: Collator) -> None:
        """Give the decoder's free slots to tokens that it lacks. Alike tokens start with alike rows in its head."""
        codec = model.codec
        assert codec is not None
        if rows is None or model.is_sharded:
            return
        used, known = codec.count_tokens(), set(codec.vocabulary.tolist())
        if self.trains_only_exit and not used:
            raise ValueError("answer_weight is 0, but an exit can learn alone only after the latents were trained")
        # In the order of their ids, so that a checkpoint does not tell how often each occurs.
        new = sorted([token for token in self.tokens if token not in known][: len(codec.vocabulary) - used])
        ids = torch.tensor(new, dtype=torch.long, device=model.device)
        embeds = model.get_input_embeddings()(ids).float()
        if not used:
            fit_scaler(codec.token_scaler, [embeds])
            fit_scaler(codec.state_scaler, chain_states(model, rows))
        for layer, head in _exit_heads(model).items():
            if not head.state_scaler.mean.any():
                head.prompt_scaler.load_state_dict(codec.token_scaler.state_dict())
                fit_scaler(head.state_scaler, chain_states(model, rows, layer))
        axes = torch.randn(embeds.shape[1], codec.head.in_features, generator=torch.Generator().manual_seed(0))
        codec.vocabulary[used : used + len(new)] = ids
        codec.head.weight[2 + used :][: len(new)] = F.normalize(codec.token_scaler(embeds) @ axes.to(embeds), dim=1)

    def adamw_weights(self, model: LatentForCausalLM) -> set[Tensor]:
        codec, modules = model.codec, filter(None, [model.codec, model.exit_maps, model.pmps, model.latent_exits])
        assert codec is not None
        weights: set[Tensor] = {weight for module in modules for weight in module.parameters()}
        return weights.difference(codec.hidden_matrices(), *(x.hidden_matrices() for x in _exit_heads(model).values()))

    def collate(self, rows: Rows, collator: Collator) -> dict[str, Tensor]:
        return collate_whole_chains(rows, collator, self.only_words_merge)

    def plan_update(self, update: Update) -> None:
        update.branches = ("answer",)
        exits = {name: term for name, term in self.active.items() if "exits" in term.passes}
        if update.step % EXIT_INTERVAL and not any(term.moves_backbone for term in exits.values()):
            update.terms = [name for name in update.terms if name not in exits]

    def run(self, states: LatentStates) -> LatentStates:
        states = run_with_chunks(states, self.has_extra_terms)
        if len(states.update.terms) < len(self.active):
            keep_in_graph(states, [states.model.exit_gates, states.model.exit_maps])
        if self.trains_only_exit:
            keep_in_graph(states, [states.model.backbone])
        return states

    def right_steps(self, validation: Validation, rows: Rows, predictions: list[Prediction]) -> list[bool]:
        return validation.written_steps(rows, ["".join(prediction.thoughts) for prediction in predictions])

    def finish(self, validation: Validation, held_out: Callable[[int], Rows]) -> dict[str, Any]:
        if self.args.chunk_threshold is not None:
            return {}
        model, asked = validation.model, self.args.eval_generation_rows
        count = MEASURED_ROWS if asked is None else min(asked, MEASURED_ROWS)
        if rows := spread(validation.questions(held_out(MEASURED_ROWS)), count):
            if self.args.should_log:
                times = f"{len(THRESHOLDS)} times over; a run that is given a chunk_threshold skips this"
                print(f"Measuring chunk_threshold on {len(rows)} held-out rows, {times}", flush=True)
            found = choose_threshold(validation.with_short_answers(rows), rows)
        else:
            kept = ReasoningOptions.resolve(model.config, {}).chunk_threshold
            text = f"There are no held-out answers to measure chunk_threshold on, so it is {kept:g}, untested."
            found = {"chunk_threshold": kept, "text": text}
        model.config.chunk_threshold = model.unset_fields["chunk_threshold"] = found["chunk_threshold"]
        return found


def _exit_heads(model: LatentForCausalLM) -> dict[int, NextLatentHead]:
    return {} if model.latent_exits is None else model.latent_exits.heads()


def _has_count(request: RunRequest) -> bool:
    return "num_latent_steps" not in request.unset_fields


def _holds(chains: list[list[int]], cue: list[int]) -> bool:
    """Whether the cue first appears before its own place, after one of `chains`."""
    texts = ([*chain, *cue[:-1]] for chain in chains)
    return any(ids[at : at + len(cue)] == cue for ids in texts for at, token in enumerate(ids) if token == cue[0])
