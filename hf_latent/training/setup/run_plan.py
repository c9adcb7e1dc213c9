"""`plan_run`: from a model's config, the arguments and the rows to everything that the trainer chooses.

Planning changes none of its inputs and needs no weights, so `hf-latent data` shows the very plan that training uses.
"""

import copy
from dataclasses import dataclass
from typing import Any

from transformers import GenerationConfig, PreTrainedTokenizerBase

from ...data.encoding import Encoder
from ...data.summary import no_steps_notice, sample_rows, share_with_steps
from ...data.tool_calls import OPEN, show_calls
from ...model import LatentConfig
from ...model.configuration_latent import DEFAULT_CUE
from ...model.text.tokenizer import BARE_MARK, adopt_tokenizer
from ..arguments import WEIGHTS, LatentTrainingArguments
from ..runtime.record import restore_arguments
from ..step.method import RunRequest
from ..step.objective import Objective
from .defaults import optimizer_defaults, rate_for_more_training
from .method_choice import BESIDE_EVERY_METHOD, choose_method

TERMS_THAT_NEED_THE_CUE = ("codi_answer", "codi_distill", "coconut")
HELD_OUT_ROWS = 500
CUE_FIELDS = ("cue", "cue_ids", "think_open_ids", "think_close_ids")


@dataclass(frozen=True)
class RunPlan:
    """What the trainer will do.

    Attributes:
        args, config, generation: Copies of what was given, with every choice made.
        tokenizer: A copy that renders the run's prompts.
        notices: Warnings for the user.
    """

    args: LatentTrainingArguments
    config: LatentConfig
    generation: GenerationConfig
    tokenizer: PreTrainedTokenizerBase
    objective: Objective
    notices: tuple[str, ...]


def plan_run(
    config: LatentConfig,
    generation: GenerationConfig,
    tokenizer: PreTrainedTokenizerBase,
    args: LatentTrainingArguments,
    request: RunRequest,
) -> RunPlan:
    """An argument is what the user gave, or else what a resumed run recorded, or else its default."""
    config, generation, args, examples = copy.copy(config), copy.copy(generation), copy.copy(args), request.examples
    if request.resumed is not None:
        restore_arguments(request.resumed, args)
    if examples is not None:
        _fit_prompt_format(config, args, examples)
    method, notices = choose_method(config, args, request)
    defaults = optimizer_defaults(config.hidden_size, args, request, method.rate_share(request))
    if request.is_trained and method.has_trained(config) and examples is not None and args.learning_rate is None:
        args.learning_rate = rate_for_more_training(defaults["learning_rate"], args, request)
        if args.learning_rate < defaults["learning_rate"]:
            notices.append(
                f"the usual rate would spoil a trained model in so short a run; it is {args.learning_rate:.2g} here"
            )
    args.fill(defaults | method.defaults(config, args))
    args.fill({**dict.fromkeys(WEIGHTS, 0.0), "eval_strategy": "no", "max_held_out_rows": HELD_OUT_ROWS})
    args.fill({"per_device_eval_batch_size": args.eval_batch_size})
    args.fill({"latent_training": method.name if config.num_latent_steps else None})
    objective = Objective(method, BESIDE_EVERY_METHOD, config, args, request)
    notices += [] if examples is None else _fit_to_rows(config, objective, examples)
    tokenizer = adopt_tokenizer(config, generation, tokenizer, "cue" in request.unset_fields)
    if config.prompt_format == "chat" and BARE_MARK in tokenizer.chat_template:
        notices.append("the tokenizer has no chat template of its own, so messages are joined without their roles")
    if (
        config.prompt_format == "chat"
        and examples is not None
        and any(OPEN in row["completion"] for row in sample_rows(examples))
    ):
        show_calls(tokenizer)
    notices += objective.method.fit(Encoder(tokenizer, config), request)
    if request.resumed is not None:
        _keep_resumed_choices(config, LatentConfig.from_pretrained(request.resumed), request.unset_fields)
    if examples is not None and objective.method.thinks:
        config.latent_training, config.tokens_per_latent = args.latent_training, args.tokens_per_latent
        # A threshold that the user has set, or a calibration, stays.
        if config.calibration is None and config.halt_threshold == config.trained_halt_threshold:
            config.halt_threshold = objective.method.halt_threshold
        config.trained_halt_threshold = objective.method.halt_threshold
    return RunPlan(args, config, generation, tokenizer, objective, tuple(notices))


def changes(before: object, after: object) -> dict[str, Any]:
    """The attributes in which a shallow copy has come to differ. Some backbones' configs cannot even be compared."""
    assigned = {name: value for name, value in vars(after).items() if value is not vars(before).get(name)}
    return {name: value for name, value in assigned.items() if value != vars(before).get(name)}


def _keep_resumed_choices(config: LatentConfig, stored: LatentConfig, unset_fields: frozenset[str]) -> None:
    config.plain_replies, config.scales_states = stored.plain_replies, stored.scales_states
    for name in unset_fields:
        if getattr(stored, name) not in (0, None, getattr(config, name)):
            config.update({field: getattr(stored, field) for field in (CUE_FIELDS if name == "cue" else [name])})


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
    # Trained latents are followed by the cue, which ordinary replies would take away.
    keeps_cue = (
        config.latent_training in ("teacher_forced", "unrolled")
        and config.num_latent_steps
        and not config.think_close_ids
    )
    if config.plain_replies is None and has_plain_chats and not (needs_cue or keeps_cue):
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
        "exits" not in term.passes for name, term in objective.terms.items() if name not in objective.extras
    ):
        raise ValueError("answer_weight is 0 and no row has steps, so there is nothing to learn from")
    if config.num_latent_steps and not has_steps:
        notices.append(no_steps_notice(first))
    return notices
