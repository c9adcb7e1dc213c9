"""`TeacherForcing`. Most updates train the latents, and one in a few the written chain."""

from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn

from ....data.encoding import Encoder, Steps
from ....data.summary import extreme_rows, sample_rows, spread
from ....evaluation.predicting import Prediction
from ....model import LatentConfig, LatentForCausalLM
from ...arguments import LatentTrainingArguments
from ...runtime.validation import Validation
from ...step.head_loss import keep_in_graph
from ...step.method import Method, RunRequest, latent_only_drawbacks, latent_only_obstacles
from ...step.sequences import Collator, Rows, run_sequence
from ...step.states import LatentStates, Update
from ...step.terms import Answer, LossTerm, Teacher
from .batches import LatentBatches, choose_tokens_per_latent, chunk_chain, count_chunks
from .passes import STEP_ENCODER, ForcedStates, StepEncoder, run_with_latents
from .scaling import fit_exit_scalers, fit_state_scalers
from .terms import Commitment, Halting, LatentExits, NextLatent, PrototypeMatching, StepTokens
from .warm_start import fit_step_encoder

WEIGHTS = {"pmps": 3.0, "step_target": 3.0, "halt": 0.5, "latent_exit": 3.0, "next_latent": 1.0, "commitment": 0.5}
DEFAULTS = {"step_decay": 1.0, "pmps_target": "embeddings", "halt_target": "steps"}
DEFAULTS |= {"latent_noise": 0.3, "written_chain_interval": 8}
SAMPLED_ROWS, EXTREME_ROWS, RIVAL_ROWS = 4000, 100, 100


class TeacherForcing(Method):
    name, thinks = "teacher_forced", True
    terms = {"answer": Answer, "teacher": Teacher, "pmps": PrototypeMatching, "step_target": StepTokens}
    terms |= {"halt": Halting, "latent_exit": LatentExits, "next_latent": NextLatent, "commitment": Commitment}
    arguments = (*(f"{term}_weight" for term in terms), "tokens_per_latent", "latent_noise", "written_chain_interval")

    def __init__(
        self, config: LatentConfig, args: LatentTrainingArguments, request: RunRequest, terms: Mapping[str, LossTerm]
    ) -> None:
        super().__init__(config, args, request, terms)
        if not args.next_latent_weight:
            raise ValueError("next_latent_weight is 0, but must be more: no other term teaches the model its latents")
        self.halt_threshold = 0.5 if "halt" in terms else None
        # How the model's latents were trained before this run, and how many.
        self.trained_by, self.trained_count = (
            config.latent_training,
            config.num_latent_steps if config.latent_training else 0,
        )

    @classmethod
    def obstacles(cls, config: LatentConfig, args: LatentTrainingArguments, request: RunRequest) -> list[str]:
        return latent_only_obstacles(config, args, request)

    @classmethod
    def drawbacks(cls, config: LatentConfig, request: RunRequest) -> list[str]:
        return latent_only_drawbacks(config, request)

    @classmethod
    def defaults(cls, config: LatentConfig, args: LatentTrainingArguments) -> dict[str, object]:
        return {**{f"{term}_weight": weight for term, weight in WEIGHTS.items()}, **DEFAULTS}

    def fit(self, encoder: Encoder, request: RunRequest) -> list[str]:
        """Set `tokens_per_latent`, and an unset `num_latent_steps` for the longest chain. Trained latents all stay."""
        config, args, count_is_unset = self.config, self.args, "num_latent_steps" in request.unset_fields
        rows = [] if request.examples is None else sample_rows(request.examples, SAMPLED_ROWS)
        kept = _steps_that_fit(encoder, rows, limit := min(args.max_length, config.position_limit or args.max_length))
        config.scales_states |= bool(rows) and self.trained_by is None
        chains, most, notices = (
            [steps for steps in kept if steps],
            None if count_is_unset else config.num_latent_steps,
            [],
        )
        args.tokens_per_latent = (
            args.tokens_per_latent or config.tokens_per_latent or choose_tokens_per_latent(chains, most)
        )
        self.note = (
            f"They are teacher-forced, with tokens_per_latent={args.tokens_per_latent}; a shorter chain takes fewer."
        )
        counts = [count_chunks(steps, args.tokens_per_latent) for steps in chains]
        if count_is_unset and counts:
            longest = _steps_that_fit(encoder, extreme_rows(request.examples, (), EXTREME_ROWS), limit)
            beyond_sample = (count_chunks(steps, args.tokens_per_latent) for steps in longest)
            config.num_latent_steps = max(self.trained_count, *counts, *beyond_sample)
        if count_is_unset and counts and not hasattr(request.examples, "__len__"):
            notices.append(
                f"a stream's first {len(rows):,} rows need up to {max(counts)} latents, and a longer chain after them "
                "would share latents between its steps; if there are any, set num_latent_steps"
            )
        if 0 < self.trained_count < config.num_latent_steps:
            notices.append(
                f"these chains are longer than the checkpoint's, so num_latent_steps grows from {self.trained_count} "
                f"to {config.num_latent_steps}"
            )
        if merged := sum(count > config.num_latent_steps for count in counts):
            notices.append(
                f"{merged / len(counts):.0%} of the chains need more than num_latent_steps={config.num_latent_steps} "
                f"latents, up to {max(counts)}, so their steps share latents"
            )
        if len(chains) < len(kept):
            lesson = "give such chats an ordinary reply" if config.plain_replies else "answer such questions"
            share = 1 - len(chains) / len(kept)
            notices.append(f"{share:.1%} of the rows have no steps, and teach the model to {lesson} after one latent")
        return notices

    def latent_targets(self, steps: Steps) -> Steps:
        return chunk_chain(steps, self.args.tokens_per_latent, self.config.num_latent_steps)

    def prepare(self, model: LatentForCausalLM) -> dict[str, nn.Module]:
        """A model that has a step encoder keeps it: it may be trained already, or sharded."""
        assert model.thinker is not None
        self.batches = LatentBatches(self.config.reply_layout(), self.args.tokens_per_latent, "halt" in self.active)
        known = getattr(model.extra_losses, STEP_ENCODER, None)
        self.fits_encoder = known is None and self.trained_by == self.name and not self.resumes
        return {STEP_ENCODER: known or StepEncoder(len(model.thinker.start)).to(model.device)}

    def start(self, model: LatentForCausalLM, rows: Any, collator: Collator) -> None:
        if rows is None or model.is_sharded:
            return
        if self.trained_by is None and self.config.scales_states:
            fit_state_scalers(model, rows)
        if self.fits_encoder:
            fit_step_encoder(
                model, cast(StepEncoder, model.extra_losses[STEP_ENCODER]), rows, collator, self.trained_count
            )
        fit_exit_scalers(model, rows)

    def adamw_weights(self, model: LatentForCausalLM) -> set[Tensor]:
        # Orthogonalizing these square matrices would cost more than the pass saves.
        modules = filter(None, [model.thinker, model.exit_maps, model.halt_head, model.pmps, model.latent_exits])
        weights: set[Tensor] = {weight for module in modules for weight in module.parameters()}
        # An exit learns to compute a step from nothing. With AdamW it stalls, as it does if its ends get Muon too.
        heads = model.latent_exits.heads().values() if model.latent_exits else ()
        return weights.difference(*(head.hidden_matrices() for head in heads))

    def collate(self, rows: Rows, collator: Collator) -> dict[str, Tensor]:
        """Both sequences of each row, since a data loader does not know which of them the update will run."""
        replies = [
            [*row["written_ids"], *row["answer_ids"], collator.eos_id]
            if "teacher" in self.active and collator.is_written(row)
            else []
            for row in rows
        ]
        return self.batches(rows, collator) | collator.sequences(
            "teacher", [row["prompt_ids"] for row in rows], replies
        )

    def plan_update(self, update: Update) -> None:
        # The second update is the first to write, so that even a short run trains both.
        writes = "teacher" in self.active and update.step % self.args.written_chain_interval == 1
        update.branches = ("teacher",) if writes else ("answer",)
        update.terms = [
            name for name, term in self.active.items() if (name == "teacher") == writes or "exits" in term.passes
        ]

    def run(self, states: LatentStates) -> LatentStates:
        if "answer" in states.update.branches:
            return run_with_latents(states, self.args.latent_noise, self.has_extra_terms)
        model = states.model
        run_sequence(states, "teacher", model.embed(states.batch["teacher_ids"]))
        keep_in_graph(states, [model.thinker, model.halt_head, model.pmps, model.latent_exits, model.extra_losses])
        return states

    def right_steps(self, validation: Validation, rows: Rows, predictions: list[Prediction]) -> list[bool]:
        """After the true latents before it, a step is right if its prediction is nearest to its own code.

        Its rivals are the steps at the same place in the other rows.
        """

        def latents(batch: Rows) -> list[tuple[Tensor, ...]]:
            states = cast(ForcedStates, validation.states_of(batch))
            return [tuple(x.cpu() for x in (states.batch["latent_indices"], states.codes, states.predicted_codes))]

        if not (rows := spread([row for row in rows if row["step_ids"]], RIVAL_ROWS)):
            return []
        places, codes, predicted = map(torch.cat, zip(*validation.over_ranks(rows, latents), strict=True))
        errors = (torch.cdist(predicted[places == at], codes[places == at]) for at in places.unique())
        return torch.cat(
            [error.diagonal() <= error.amin(1) + 1e-2 for error in errors if len(error) > 1] or [places[:0]]
        ).tolist()


def _steps_that_fit(encoder: Encoder, rows: Rows, max_length: int) -> list[Steps]:
    if not rows:
        return []
    encoded = encoder({name: [row[name] for row in rows] for name in rows[0]})
    return [steps for steps, size in zip(encoded["step_ids"], encoded["length"], strict=True) if size <= max_length]
