"""Which method a run takes. Nothing changes it in silence: a choice states its reason, and a conflict is an error."""

from ...model import LatentConfig
from ..arguments import LatentTrainingArguments
from ..methods.baselines.answer_only import AnswerOnly
from ..methods.baselines.chain_only import ChainOnly
from ..methods.readable.method import Readable
from ..methods.teacher_forcing.method import TeacherForcing
from ..methods.token_exits.part import TokenExits
from ..methods.unrolled.method import Unrolled
from ..step.method import Method, RunRequest, lacks_steps

# By their `latent_training`. A new model gets the first that suits its run.
METHODS: dict[str, type[Method]] = {method.name: method for method in (Readable, TeacherForcing, Unrolled)}
BESIDE_EVERY_METHOD = (TokenExits,)


def choose_method(
    config: LatentConfig, args: LatentTrainingArguments, request: RunRequest
) -> tuple[type[Method], list[str]]:
    """The method, and what the run should say about it."""
    if not config.num_latent_steps:
        # A baseline is the latent model's recipe with num_latent_steps=0, so the arguments for latents may stay in it.
        return ChainOnly if args.teacher_weight else AnswerOnly, []
    obstacles = {name: _obstacles(method, config, args, request) for name, method in METHODS.items()}
    able, trained = [name for name in METHODS if not obstacles[name]], config.latent_training
    if name := args.latent_training or trained:
        if name not in able:
            whose = "" if args.latent_training else ", by which this model's latents were trained"
            raise ValueError(
                f"{' and '.join(obstacles[name])} cannot go with latent_training={name!r}{whose}; leave that out"
                + "".join(f", or set latent_training={other!r}" for other in able)
            )
        if not args.latent_training and METHODS[name] is not Unrolled and (lacking := lacks_steps(config, request)):
            raise ValueError(
                f"{lacking[0]} would teach this trained model to stop thinking early; leave those rows out, write "
                f"their steps with `hf-latent trace`, or if that is meant, set latent_training={name!r}"
                + " and plain_replies=True"
                * (config.prompt_format == "chat")
            )
        notice = f"this model's latents were trained with latent_training={trained!r}, and go on with {name!r}"
        notice += ". Its latent exits start afresh" * config.latent_exits
        return METHODS[name], [notice] if trained not in (None, name) else []
    if not able:
        reasons = (f"{name!r} cannot take {' and '.join(found)}" for name, found in obstacles.items())
        raise ValueError(f"no latent_training fits this run: {', and '.join(reasons)}; leave one side out")
    against = {name: found + METHODS[name].drawbacks(config, request) for name, found in obstacles.items()}
    name = min(able, key=lambda name: bool(against[name]))
    return METHODS[name], [
        f"training with latent_training={name!r}, and not {other!r}, because of {' and '.join(reasons)}"
        for other, reasons in against.items()
        if reasons and other != name
    ]


def _obstacles(
    method: type[Method], config: LatentConfig, args: LatentTrainingArguments, request: RunRequest
) -> list[str]:
    """An argument that is unset, 0 or false asks for nothing, and so is none."""
    others = dict.fromkeys(name for other in METHODS.values() for name in other.arguments)
    given = [name for name in others if name not in method.arguments and getattr(args, name)]
    if method is not Readable:
        # A readable checkpoint has no projection to go on with.
        given += ["readable latents"] * config.is_readable
        given += ["chunk_threshold"] * (
            not config.is_readable and {args.chunk_threshold, config.chunk_threshold} != {None}
        )
    return list(dict.fromkeys(given)) + method.obstacles(config, args, request)
