"""Whether a run is teacher-forced or unrolled, and for teacher forcing, how its chains are cut into latents."""

from typing import Any

from ...data.chunks import choose_tokens_per_latent, count_chunks
from ...data.encoding import Encoder
from ...data.summary import sample_rows, share_with_steps
from ...model import LatentConfig
from ..arguments import LatentTrainingArguments
from ..step.objective import ExtraLosses
from ..terms import LossTerm

UNROLLED_TERMS = ("codi_answer", "codi_distill", "sim_cot", "coconut", "skip")
# A row without steps teaches a teacher-forced model to answer at once, while an unrolled one still thinks on it.
MIN_SHARE_WITH_STEPS = 0.9
SAMPLED_ROWS = 4000


def needs_of_unrolled_loop(config: LatentConfig, args: LatentTrainingArguments, extra_losses: ExtraLosses) -> list[str]:
    """The settings of this run that only the unrolled loop can honour."""
    has_pmps, direction = args.pmps_weight > 0, (config.pmps_options or {}).get("direction", "cot_to_latent")
    needs = {
        "distill_weight": args.distill_weight and not args.is_automatic("distill_weight"),
        **{f"{term}_weight": getattr(args, f"{term}_weight") for term in UNROLLED_TERMS},
        "pmps_target='shared'": has_pmps and args.pmps_target == "shared" and not args.is_automatic("pmps_target"),
        f"PMPS's direction={direction!r}": has_pmps and direction != "cot_to_latent",
        "drop_last_step": args.drop_last_step,
        "torch_compile": args.torch_compile,
        "latent_iterations": config.latent_iterations is not None,
        "latent_projection=False": not config.latent_projection,
    }
    for name, entry in extra_losses.items():
        if isinstance(entry, tuple | list) and isinstance(entry[0], LossTerm) and entry[1]:
            needs[f"extra_losses[{name!r}], whose passes are not ('student',),"] = set(entry[0].passes) != {"student"}
    return [name for name, is_asked in needs.items() if is_asked]


def check_can_teacher_force(config: LatentConfig, args: LatentTrainingArguments, extra_losses: ExtraLosses) -> None:
    if needs := needs_of_unrolled_loop(config, args, extra_losses):
        raise ValueError(
            f"{' and '.join(needs)} cannot go with teacher-forced latents; leave that out, or set "
            "latent_training='unrolled'"
        )


def choose_latent_training(
    config: LatentConfig,
    args: LatentTrainingArguments,
    extra_losses: ExtraLosses,
    examples: Any,
    has_own_collator: bool = False,
    has_own_optimizer: bool = False,
) -> str:
    """What `args` ask for. By default teacher forcing, unless something in the run was made for the unrolled loop."""
    sets_chunks = not args.is_automatic("tokens_per_latent") and args.tokens_per_latent is not None
    is_given = not args.is_automatic("latent_training")
    if is_given and args.latent_training == "unrolled":
        if sets_chunks:
            raise ValueError("tokens_per_latent has no effect with latent_training='unrolled'; leave one of them out")
        return "unrolled"
    if not config.num_latent_steps:
        # The baselines are a recipe with num_latent_steps=0, and have no latents to train either way.
        return "unrolled"
    with_steps = None if examples is None else share_with_steps(examples)
    if is_given or sets_chunks:
        if has_own_collator:
            raise ValueError("teacher forcing builds its own batches; leave data_collator out")
        if with_steps == 0:
            raise ValueError("teacher forcing makes its latents from the steps, but no row has any; leave it out")
        return "teacher_forced"
    keeps_unrolled = (
        config.latent_training == "unrolled"
        or not with_steps
        or (with_steps < MIN_SHARE_WITH_STEPS and not config.plain_replies)
        or has_own_collator
        or has_own_optimizer
        or extra_losses
        or (config.latent_exits and config.latent_training is None)
        or 0 in (args.answer_weight, args.step_target_weight, args.halt_weight)
        or needs_of_unrolled_loop(config, args, extra_losses)
    )
    return "unrolled" if keeps_unrolled else "teacher_forced"


def fit_latents_to_chains(
    config: LatentConfig, args: LatentTrainingArguments, encoder: Encoder, examples: Any, count_is_unset: bool
) -> list[str]:
    """Set `tokens_per_latent` and, if it is unset, a `num_latent_steps` for the longest chain. Returns warnings.

    A model whose latents are trained already never gets fewer.
    """
    rows = sample_rows(examples, SAMPLED_ROWS) if examples is not None else []
    encoded = (
        encoder({name: [row[name] for row in rows] for name in rows[0]}) if rows else {"step_ids": [], "length": []}
    )
    max_length = min(args.max_length, config.position_limit or args.max_length)
    kept = [steps for steps, length in zip(encoded["step_ids"], encoded["length"], strict=True) if length <= max_length]
    chains = [steps for steps in kept if steps]
    max_latents = None if count_is_unset else config.num_latent_steps
    args.choose({"tokens_per_latent": config.tokens_per_latent or choose_tokens_per_latent(chains, max_latents)})
    assert args.tokens_per_latent is not None
    counts = [count_chunks(steps, args.tokens_per_latent) for steps in chains]
    notices, trained = [], 0 if config.latent_training is None else config.num_latent_steps
    if count_is_unset and counts:
        config.num_latent_steps = max(trained, *counts)
    if 0 < trained < config.num_latent_steps:
        notices.append(
            f"these chains are longer than the checkpoint's, so num_latent_steps grows from {trained} to "
            f"{config.num_latent_steps}"
        )
    if merged := sum(count > config.num_latent_steps for count in counts):
        notices.append(
            f"{merged / len(counts):.0%} of the chains need more than num_latent_steps={config.num_latent_steps} "
            f"latents, up to {max(counts)}, so their steps share latents"
        )
    if len(chains) < len(kept):
        lesson = "give such chats an ordinary reply" if config.plain_replies else "answer such questions"
        notices.append(
            f"{1 - len(chains) / len(kept):.1%} of the rows have no steps, and teach the model to {lesson} after one "
            "latent"
        )
    return notices
