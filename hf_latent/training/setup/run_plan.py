"""`plan_run`: from a model's config, the arguments and the rows to everything that the trainer chooses.

Planning changes none of its inputs and needs no weights, so `hf-latent data` shows the very plan that training uses.
"""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from transformers import GenerationConfig, PreTrainedTokenizerBase

from ...data.encoding import Encoder
from ...data.summary import latent_count_for, no_steps_notice, share_with_steps
from ...model import LatentConfig
from ...model.configuration_latent import DEFAULT_CUE
from ...model.text.tokenizer import BARE_MARK, adopt_tokenizer
from ..arguments import LatentTrainingArguments
from ..step.objective import ExtraLosses, Objective
from ..teacher_forcing.objective import TeacherForcedObjective
from .defaults import LEGACY_DEFAULTS, choose_settings, read_record
from .latent_training import choose_latent_training, fit_latents_to_chains

TERMS_THAT_NEED_THE_CUE = ("codi_answer", "codi_distill", "coconut")
TRAINED_HALT_THRESHOLD = 0.5
CUE_FIELDS = ("cue", "cue_ids", "think_open_ids", "think_close_ids")


@dataclass(frozen=True)
class RunRequest:
    """What a trainer was given, beside its config and arguments.

    Attributes:
        examples: The training rows, or None.
        unset_fields: The fields of a new model's config that nobody has set, and that may be fitted to the rows.
        has_own_collator, has_own_optimizer: Whether the user passed a collator, and a built optimizer.
        can_use_muon: False under FSDP, or with an optimizer of the user's.
    """

    examples: Any
    unset_fields: frozenset[str] = frozenset()
    extra_losses: ExtraLosses = field(default_factory=dict)
    uses_lora: bool = False
    has_own_collator: bool = False
    has_own_optimizer: bool = False
    can_use_muon: bool = True


@dataclass(frozen=True)
class RunPlan:
    """What the trainer will do.

    Attributes:
        settings: A value for each argument that may be left to the trainer.
        config_changes, generation_changes: For the model's `config` and `generation_config`.
        tokenizer: A copy that renders the run's prompts.
        notices: Warnings for the user.
    """

    settings: Mapping[str, Any]
    config_changes: Mapping[str, Any]
    generation_changes: Mapping[str, Any]
    tokenizer: PreTrainedTokenizerBase
    notices: tuple[str, ...] = ()


def build_objective(config: LatentConfig, args: LatentTrainingArguments, extra_losses: ExtraLosses) -> Objective:
    is_forced = args.latent_training == "teacher_forced" and config.num_latent_steps > 0
    return (TeacherForcedObjective if is_forced else Objective)(config, args, extra_losses)


def plan_run(
    config: LatentConfig,
    generation: GenerationConfig,
    tokenizer: PreTrainedTokenizerBase,
    args: LatentTrainingArguments,
    request: RunRequest,
) -> RunPlan:
    planned, generation, args, examples = copy.copy(config), copy.copy(generation), copy.copy(args), request.examples
    count_is_unset = "num_latent_steps" in request.unset_fields
    if count_is_unset and config.latent_training is None:
        planned.num_latent_steps = latent_count_for(examples) or planned.num_latent_steps
    if examples is not None:
        _fit_prompt_format(planned, args, examples)
    latent_training = choose_latent_training(
        planned, args, request.extra_losses, examples, request.has_own_collator, request.has_own_optimizer
    )
    args.choose(choose_settings(planned.hidden_size, args, request.uses_lora, request.can_use_muon, latent_training))
    objective = build_objective(planned, args, request.extra_losses)
    notices = [] if examples is None else _fit_to_rows(planned, objective, examples)
    tokenizer = adopt_tokenizer(planned, generation, tokenizer, "cue" in request.unset_fields)
    if planned.prompt_format == "chat" and BARE_MARK in tokenizer.chat_template:
        notices.append("the tokenizer has no chat template of its own, so messages are joined without their roles")
    if latent_training == "teacher_forced":
        notices += fit_latents_to_chains(planned, args, Encoder(tokenizer, planned), examples, count_is_unset)
    elif examples is not None and count_is_unset and (needed := latent_count_for(examples)) > planned.num_latent_steps:
        notices.append(
            f"many of these rows have up to {needed} steps, which will share the {planned.num_latent_steps} latents of "
            f"this checkpoint; pass num_latent_steps={needed} to give each its own"
        )
    if examples is not None:
        _record_latent_training(planned, objective)
    token_ids = {name: getattr(generation, name) for name in ("eos_token_id", "pad_token_id")}
    return RunPlan(_settings(args), _changes(config, planned), token_ids, tokenizer, tuple(notices))


def plan_resume(
    plan: RunPlan, config: LatentConfig, args: LatentTrainingArguments, request: RunRequest, checkpoint: str
) -> RunPlan:
    """The plan under which `checkpoint` was started, as changes to a `config` that `plan` has been applied to."""
    planned, args = copy.copy(config), copy.copy(args)
    stored, record = LatentConfig.from_pretrained(checkpoint), read_record(checkpoint)
    args.choose(record)
    planned.plain_replies = stored.plain_replies
    if config.num_latent_steps:
        planned.scales_states = stored.scales_states
        for name in ("latent_training", "tokens_per_latent"):
            if record[name] != getattr(args, name):
                raise ValueError(
                    f"{checkpoint} has {name}={record[name]!r}, but this run has {getattr(args, name)!r}; resume "
                    "with the settings that it was started with"
                )
    for name in request.unset_fields:
        if getattr(stored, name) not in (0, None, getattr(config, name)):
            planned.update({field: getattr(stored, field) for field in (CUE_FIELDS if name == "cue" else [name])})
    if request.examples is not None:
        _record_latent_training(planned, build_objective(planned, args, request.extra_losses))
    changes = _changes(config, planned)
    return replace(plan, settings=_settings(args), config_changes=changes, generation_changes={}, notices=())


def _settings(args: LatentTrainingArguments) -> dict[str, Any]:
    return {name: getattr(args, name) for name in LEGACY_DEFAULTS}


def _changes(config: LatentConfig, planned: LatentConfig) -> dict[str, Any]:
    # `planned` is a shallow copy. Some backbones' configs cannot be compared, even with themselves.
    assigned = {name: value for name, value in vars(planned).items() if value is not vars(config).get(name)}
    return {name: value for name, value in assigned.items() if value != vars(config).get(name)}


def _fit_prompt_format(config: LatentConfig, args: LatentTrainingArguments, examples: Any) -> None:
    """Set whether prompts are chats, and whether those without steps get ordinary replies."""
    if (first := next(iter(examples), None)) is None:
        return
    is_chat = not isinstance(first["prompt"], str)
    if is_chat and config.prompt_format == "text":
        raise ValueError(
            "the rows are chats, but this model takes bare questions; set prompt_format='chat', and pass the base "
            "model's tokenizer as processing_class"
        )
    config.prompt_format = config.prompt_format or ("chat" if is_chat else "text")
    needs_cue = [f"{term}_weight" for term in TERMS_THAT_NEED_THE_CUE if getattr(args, f"{term}_weight")]
    if config.plain_replies and needs_cue:
        raise ValueError(f"{needs_cue[0]} needs the cue after the latents; leave it out, or set plain_replies=False")
    has_plain_chats = config.prompt_format == "chat" and share_with_steps(examples) < 1
    if config.plain_replies is None and has_plain_chats and not needs_cue:
        config.plain_replies = True


def _fit_to_rows(config: LatentConfig, objective: Objective, examples: Any) -> list[str]:
    """Set the way of reasoning in which the checkpoint answers: that which this run trains."""
    if (first := next(iter(examples), None)) is None:
        return []
    has_steps, notices = share_with_steps(examples) > 0, []
    answers = objective.taught & {"latent", "mixed"}
    if "explicit" in objective.taught and has_steps and not (config.num_latent_steps and answers):
        config.reasoning = "explicit"
        if config.cue is None and config.cue_ids is None:
            config.cue = DEFAULT_CUE
    elif answers:
        if config.reasoning == "explicit":
            notices.append("this run trains answers after latents, so config.reasoning is no longer 'explicit'")
        config.reasoning = "mixed" if "mixed" in answers else "latent"
    elif not has_steps and any(
        term.needs != "exits" for name, term in objective.terms.items() if name not in objective.extras
    ):
        raise ValueError("answer_weight is 0 and no row has steps, so there is nothing to learn from")
    if config.num_latent_steps and not has_steps:
        notices.append(no_steps_notice(first))
    return notices


def _record_latent_training(config: LatentConfig, objective: Objective) -> None:
    """Note how the latents are trained. Teacher forcing turns halting on, unless the user has set a threshold."""
    if not objective.thinks:
        return
    config.latent_training, config.tokens_per_latent = objective.args.latent_training, objective.args.tokens_per_latent
    halts = config.latent_training == "teacher_forced" and "halt" in objective.terms
    threshold = TRAINED_HALT_THRESHOLD if halts else None
    if config.calibration is None and config.halt_threshold == config.trained_halt_threshold:
        config.halt_threshold = threshold
    config.trained_halt_threshold = threshold
