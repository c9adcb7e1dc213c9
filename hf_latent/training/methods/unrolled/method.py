"""`Unrolled`: its defaults, its batches, and the decoder that its passes run on."""

import logging
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ....data.encoding import Encoder
from ....data.summary import latent_count_for
from ....model import LatentConfig, LatentForCausalLM
from ....model.backbone.decoder import IncrementalDecoder, UncachedDecoder
from ...arguments import LatentTrainingArguments
from ...step.chains import collate_chains
from ...step.fast_paths import cached_decoder, can_cache
from ...step.method import Method, RunRequest
from ...step.sequences import IGNORED, Collator, Rows, mask_of, pad
from ...step.states import LatentStates, Update
from ...step.terms import Answer, LossTerm, Teacher
from .coconut import Coconut
from .codi import CodiAnswer, CodiDistill
from .compiled import FixedShapeDecoder, can_compile, compiled_step, shortest_window
from .passes import UnrolledStates, run_student, run_teacher
from .sim_cot import SimCot
from .terms import Distill, Halt, LatentExit, Pmps, StepTarget

logger = logging.getLogger(__name__)

DEFAULTS = {"distill_weight": 1.0, "pmps_weight": 0.5, "step_target_weight": 1.0, "latent_exit_weight": 0.1}


class Unrolled(Method):
    name, takes_flash_attention = "unrolled", False
    terms = {"answer": Answer, "teacher": Teacher, "distill": Distill, "pmps": Pmps, "step_target": StepTarget}
    terms |= {"halt": Halt, "latent_exit": LatentExit, "codi_answer": CodiAnswer, "codi_distill": CodiDistill}
    terms |= {"sim_cot": SimCot, "coconut": Coconut}
    arguments = (
        *(f"{term}_weight" for term in (*terms, "skip")),
        "coconut_writes_rest",
        "drop_last_step",
        "torch_compile",
    )

    def __init__(
        self, config: LatentConfig, args: LatentTrainingArguments, request: RunRequest, terms: Mapping[str, LossTerm]
    ) -> None:
        super().__init__(config, args, request, terms)
        if args.halt_weight and config.latent_iterations is not None:
            raise ValueError("halting needs sequential latents; set halt_weight to 0, or latent_iterations to None")
        if args.drop_last_step is None:
            args.drop_last_step = any(term.drops_last_step for term in terms.values())
        self.has_teacher = "teacher" in self.passes
        # Exits that are trained alone learn from the answer.
        self.has_student = "student" in self.passes or (not self.has_teacher and "exits" in self.passes)
        self.thinks, self.caches = self.has_student or "prompt" in self.passes, True
        # A model that answers only by writing its chain needs the whole of it.
        self.drops_last_step = self.has_student and args.drop_last_step
        self.note = "The teacher's chain leaves out the last step, which gives the answer away." * self.drops_last_step

    @classmethod
    def defaults(cls, config: LatentConfig, args: LatentTrainingArguments) -> dict[str, object]:
        # Its label, "latent i finishes a row of i steps", holds when step targets tie latent i to step i.
        halts = args.answer_weight and args.step_target_weight != 0 and config.latent_iterations is None
        others = {"step_decay": 0.7, "pmps_target": "embeddings", "halt_target": "correct"}
        return {**DEFAULTS, "halt_weight": 0.5 if halts else 0.0, **others}

    def fit(self, encoder: Encoder, request: RunRequest) -> list[str]:
        config = self.config
        if request.examples is None or "num_latent_steps" not in request.unset_fields:
            return []
        needed = latent_count_for(request.examples)
        if config.latent_training is None:
            config.num_latent_steps = needed or config.num_latent_steps
        notice = (
            f"many of these rows have up to {needed} steps, which will share the {config.num_latent_steps} latents of "
            f"this checkpoint; pass num_latent_steps={needed} to give each its own"
        )
        return [notice] if needed > config.num_latent_steps else []

    def start(self, model: LatentForCausalLM, rows: Any, collator: Collator) -> None:
        self.caches, family = can_cache(model, self.args.device), model.config.text_config.model_type
        if self.args.torch_compile and not can_compile(model):
            raise ValueError(
                f"torch_compile needs a latent step of fixed shapes, which {family} does not give; leave it out"
            )
        if not self.caches and self.passes & {"skip", "latent_exits"}:
            raise ValueError("skip_weight and latent_exits need the cached pass, which this model cannot take")
        if not self.caches:
            logger.warning(
                "%s's cached pass does not give the gradients of an uncached one here, so each latent step reads its "
                "whole row again. That is right, but several times slower",
                family,
            )

    def collate(self, rows: Rows, collator: Collator) -> dict[str, Tensor]:
        heads, answers = [row["prompt_ids"][:-1] for row in rows], [row["answer_ids"] for row in rows]
        width, lasts = max(map(len, answers)), [row["prompt_ids"][-1:] for row in rows]
        batch = collate_chains(rows, collator, lasts, feeds_all=False, drops_last_step=self.drops_last_step)
        if not self.has_teacher:
            batch["teacher_labels"].fill_(IGNORED)
        return batch | {
            "prompt_ids": pad(heads, collator.eos_id, "left"),
            "prompt_mask": mask_of(heads, "left"),
            "answer_ids": pad(answers, collator.eos_id)[:, :width],
            "answer_mask": mask_of(answers)[:, :width],
            "answer_labels": pad([[*answer, collator.eos_id] for answer in answers], IGNORED),
            "answer_offset": torch.tensor([row["answer_offset"] for row in rows]),
        }

    def plan_update(self, update: Update) -> None:
        update.branches = ("answer",) * self.has_student + ("teacher",) * self.has_teacher

    def run(self, states: LatentStates) -> LatentStates:
        states = UnrolledStates.after_prompt(states, self._decoder(states))
        if self.has_student:
            run_student(states, self.passes, self.args.seed)
        if self.has_teacher:
            run_teacher(states)
        return states

    def _decoder(self, states: LatentStates) -> IncrementalDecoder:
        model, args, widths = states.model, self.args, {name: x.shape[-1] for name, x in states.batch.items()}
        if args.torch_compile and torch.is_grad_enabled():
            longest = widths["prompt_ids"] + len(self.config.reply_layout().slots()) + widths["answer_labels"]
            if longest <= shortest_window(model):
                step = compiled_step(args.torch_compile_backend or "inductor", args.torch_compile_mode)
                return FixedShapeDecoder(model.runner, step, self.config.num_latent_steps)
        return cached_decoder(model) if self.caches else UncachedDecoder(model.runner)
