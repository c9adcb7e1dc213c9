"""`LatentConfig`: the only stored source of how a checkpoint thinks, exits and finds its base model."""

from collections.abc import Mapping
from typing import Any

import transformers

# Checked before any other import: an older Transformers names its cache differently and gives wrong logits.
if tuple(int(part) for part in transformers.__version__.split(".")[:2]) < (5, 27):
    raise ImportError(
        f"hf_latent needs transformers 5.27 or newer, but {transformers.__version__} is installed; "
        "run: pip install -U 'transformers>=5.27,<6'"
    )

from transformers import AutoConfig, PreTrainedConfig
from transformers.configuration_utils import SubConfigSpec

from .latents.layout import ReplyLayout

FORMAT_VERSION = 4
DEFAULT_CUE = "The answer is:"
DEFAULT_EXIT_THRESHOLD = 0.85
DEFAULT_MIN_CONFIDENCE = 0.9
# For readable latents whose run has not measured a threshold.
DEFAULT_CHUNK_THRESHOLD = 0.9
CHOICES = {
    "reasoning": ("latent", "explicit", "mixed", "auto"),
    "early_exit": ("off", "skip", "verified"),
    "exit_map": ("linear", "attention"),
    "step_joiner": ("line", "space"),
    "prompt_format": (None, "text", "chat"),
}
# Far above any use, so that a slip is refused before anything of that size is built.
MOST_LATENTS = 2**16


def check_settings(**settings: Any) -> None:
    """Refuse a bad value of a setting that the config and `generate` share."""
    for name, value in settings.items():
        if name in CHOICES and value not in CHOICES[name]:
            raise ValueError(f"{name} is {value!r}, but must be one of {CHOICES[name]}")
        if (
            name.endswith(("_threshold", "_probability", "_confidence"))
            and value is not None
            and not (isinstance(value, int | float) and 0 <= value <= 1)
        ):
            raise ValueError(f"{name} is {value!r}, but must be between 0 and 1")
    steps, iterations = settings["num_latent_steps"], settings["latent_iterations"]
    if type(steps) is not int or steps < 0:
        raise ValueError(f"num_latent_steps is {steps!r}, but must be a whole number, 0 or more")
    for name in ("num_latent_steps", "latent_iterations"):
        if isinstance(count := settings[name], int) and count > MOST_LATENTS:
            raise ValueError(f"{name} is {count}, but must be at most {MOST_LATENTS}")
    if iterations is not None and (type(iterations) is not int or iterations < 1):
        raise ValueError(f"latent_iterations is {iterations!r}, but must be 1 or more, or None for sequential latents")
    if iterations is not None and settings["halt_threshold"] is not None:
        raise ValueError("halting needs sequential latents; set halt_threshold or latent_iterations to None")
    if iterations is not None and settings["latent_exit_threshold"] is not None:
        raise ValueError("exits in latent steps need sequential latents; unset latent_exit_threshold")


def _of_backbone(name: str) -> property:
    """An attribute of the backbone's config, which other libraries expect to find on a model's own."""
    return property(
        lambda config: getattr(config.get_text_config(), name),
        lambda config, value: setattr(config.get_text_config(), name, value),
    )


class LatentConfig(PreTrainedConfig):
    """How a model thinks, exits and finds its base. The library fills in the fields that are not listed.

    Args:
        text_config: The backbone's config.
        num_latent_steps: How many latents; 0 gives a plain LM with exits. Readable ones take as many as the chain
            needs, and this only ends an endless one.
        chunk_threshold: A readable latent takes another token while the confidence in it is above this. At 1, every
            token gets its own pass. By default a run measures it.
        latent_iterations: Refine all latents together this many times. None takes them one by one.
        reasoning: "latent" answers after the latents, "explicit" writes the chain, and "mixed" writes what is left
            of the chain after the latents. "auto" is "latent" where the model is confident, and else "explicit".
        min_confidence: An answer's least confidence for that. 0 never writes a chain, and 1 always does.
        latent_projection: If false, a latent is the last hidden state itself, as in Coconut.
        projection_gain: The first scale of the projection's output. By default that of the embeddings.
        pmps_options: The options of `PMPSLatentSupervisor`.
        exit_layers: The layers, from 0, after which a token may exit. By default three, evenly spaced.
        exit_map: "linear", or "attention" for a small block that only drafts. `ExitTrainer` trains that.
        latent_exits: Whether latent steps have gates and maps of their own, at the same layers.
        latent_exit_threshold: A latent exits when such a gate's confidence is above this. None never exits.
        exit_vocab_size: Exits choose from only this many frequent tokens.
        early_exit: "off", "skip" or "verified".
        exit_threshold: A token exits when a gate's confidence is above this.
        skip_min_probability: A token skips only if its exit's top choice is this likely.
        halt_threshold: Thinking stops when the halting head's confidence is above this. None never stops.
        prompt_format: "text" or "chat". By default as the training rows are.
        step_joiner: What stands between written steps: a "line" break, or a "space" as in CODI.
        cue, cue_ids: The text before the answer, and its ids.
        plain_replies: Whether a row without steps is an ordinary reply. The cue then only ends a written chain, and is
            not fed after the latents. A trainer turns this on if some of its rows are chats without steps.
    """

    model_type = "hf_latent"
    sub_configs_defaults = {"text_config": SubConfigSpec(config_class=AutoConfig, model_type="gpt2")}

    text_config: Any = None
    num_latent_steps: int = 6
    chunk_threshold: float | None = None
    latent_iterations: int | None = None
    reasoning: str = "latent"
    min_confidence: float = DEFAULT_MIN_CONFIDENCE
    latent_projection: bool = True
    projection_gain: float | None = None
    pmps_options: dict[str, Any] | None = None
    exit_layers: list[int] | None = None
    exit_map: str = "linear"
    latent_exits: bool = False
    latent_exit_threshold: float | None = None
    exit_vocab_size: int | None = None
    early_exit: str = "off"
    exit_threshold: float = DEFAULT_EXIT_THRESHOLD
    skip_min_probability: float = 0.0
    halt_threshold: float | None = None
    calibration: dict[str, Any] | None = None
    # What `calibrate --max_error_rate` promises for the answers whose confidence is at least its "unsure_below".
    error_bound: dict[str, Any] | None = None
    # The fields of `Familiar`.
    familiar: dict[str, Any] | None = None
    # Before format 4, "auto" went by the halting head. A checkpoint that was saved so keeps the answers that it had.
    auto_by_halting: bool = False

    # How the latents were trained; None while they are new. A checkpoint that does not say was unrolled.
    latent_training: str | None = "unrolled"
    tokens_per_latent: int | None = None
    # `halt_threshold` without a calibration. Teacher-forced latents have not learnt to think past a chain's end.
    trained_halt_threshold: float | None = None
    # Whether the projection and the halting head standardize the states that they read.
    scales_states: bool = False

    prompt_format: str | None = None
    step_joiner: str = "line"
    cue: str | None = None
    cue_ids: list[int] | None = None
    plain_replies: bool | None = None
    # A thinking model's tags. The opener is empty when the chat template opens the block itself.
    think_open_ids: list[int] | None = None
    think_close_ids: list[int] | None = None
    # What the chat template writes to open a reply. The latents follow it.
    generation_prompt_ids: list[int] | None = None

    format_version: int = 1
    includes_backbone: bool = True
    adapter_config: dict[str, Any] | None = None
    base_model_name_or_path: str | None = None
    base_revision: str | None = None
    base_subfolder: str = ""
    base_fingerprint: int | None = None
    base_digest: str | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        if self.format_version > FORMAT_VERSION:
            raise ValueError(
                f"this checkpoint has format_version {self.format_version}, but this code reads up to "
                f"{FORMAT_VERSION}; upgrade hf_latent"
            )
        super().__post_init__(**kwargs)
        depth = self.get_text_config().num_hidden_layers
        if self.exit_layers is None:
            self.exit_layers = [layer for k in (1, 2, 3) if 0 <= (layer := round(depth * k / 4) - 1) < depth - 1]
        self.exit_layers = sorted(set(self.exit_layers))
        if self.cue is None and self.cue_ids is None and self.num_latent_steps:
            self.cue = DEFAULT_CUE
        self.pmps_options = dict(self.pmps_options or {})
        # `transformers serve` looks this name up in transformers itself.
        self.architectures = ["AutoModelForCausalLM"]
        self.auto_map = {
            "AutoConfig": "configuration_latent.LatentConfig",
            "AutoModel": "modeling_latent.LatentForCausalLM",
            "AutoModelForCausalLM": "modeling_latent.LatentForCausalLM",
        }
        self.check()

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        return super().from_dict({"auto_by_halting": config_dict.get("reasoning") == "auto"} | config_dict, **kwargs)

    def check(self) -> None:
        thresholds = ("exit_threshold", "skip_min_probability", "halt_threshold", "min_confidence", "chunk_threshold")
        names = (*CHOICES, "num_latent_steps", "latent_iterations", "latent_exit_threshold", *thresholds)
        check_settings(**{name: getattr(self, name) for name in names})
        self.check_exits(self.early_exit, self.latent_exit_threshold)
        self.check_readable(vars(self))
        if self.latent_exits and not (self.num_latent_steps and self.exit_layers and self.latent_iterations is None):
            raise ValueError("latent_exits needs exit layers and sequential latents; set it to false")
        last = self.get_text_config().num_hidden_layers - 1
        for layer in self.exit_layers or ():
            if not 0 <= layer < last:
                raise ValueError(
                    f"exit_layers has {layer}, but this model's layers are 0–{last}, and the last cannot be an exit"
                )
        size, vocab_size = self.exit_vocab_size, self.get_text_config().vocab_size
        if size is not None and (type(size) is not int or not 2 <= size <= vocab_size):
            raise ValueError(
                f"exit_vocab_size is {size!r}, but must be from 2 to this model's {vocab_size} tokens, or None"
            )

    @property
    def is_readable(self) -> bool:
        return self.latent_training == "readable" and self.num_latent_steps > 0

    @property
    def latent_exit_layers(self) -> list[int]:
        """Readable latents exit only after the first of the exit layers."""
        layers = list(self.exit_layers or ()) if self.latent_exits else []
        return sorted(layers)[:1] if self.is_readable else layers

    def check_readable(self, settings: Mapping[str, Any]) -> None:
        """Refuse those of a config's or a call's `settings` that belong to the other kinds of latents."""
        refused = [name for name in ("halt_threshold", "latent_iterations") if settings[name] is not None]
        refused += ["reasoning='mixed'"] * (settings["reasoning"] == "mixed")
        if self.is_readable and refused:
            raise ValueError(f"readable latents cannot take {' or '.join(refused)}; their dial is chunk_threshold")

    def check_exits(self, early_exit: str, latent_exit_threshold: float | None) -> None:
        """Refuse a way of exiting for which this model has no modules."""
        if early_exit == "skip" and self.exit_map == "attention":
            raise ValueError("early_exit is 'skip', but this model's attention maps only draft; use 'verified'")
        if latent_exit_threshold is not None and not self.latent_exits:
            raise ValueError(
                "latent_exit_threshold is set, but this model's latents have no exits; train it with latent_exits"
            )

    def reply_layout(self, reasoning: str = "latent", num_latent_steps: int | None = None) -> ReplyLayout:
        """What is fed after a prompt under `reasoning`. By default it has this config's number of latents."""
        if reasoning == "explicit":
            return ReplyLayout()
        if self.is_readable:
            opener, cue = tuple(self.think_open_ids or ()), tuple(self.cue_ids or ())
            return ReplyLayout(opener, cue=cue, cue_is_returned=bool(self.think_close_ids), is_readable=True)
        num_latents = self.num_latent_steps if num_latent_steps is None else num_latent_steps
        return ReplyLayout(
            opener=tuple(self.think_open_ids or ()),
            num_latents=num_latents if self.num_latent_steps else None,
            cue=() if reasoning == "mixed" else tuple(self.cue_ids or ()),
            cue_is_returned=bool(self.think_close_ids),
            cue_is_fed=bool(self.think_close_ids) or not self.plain_replies,
        )

    def take_calibration(self, settings: Mapping[str, Any]) -> None:
        """Other settings give other answers, for which a bound on errors no longer holds."""
        if any(getattr(self, name) != value for name, value in settings.items()):
            self.error_bound = None
        self.update(dict(settings))

    def forget_calibration(self) -> None:
        self.calibration, self.early_exit, self.latent_exit_threshold = None, "off", None
        self.halt_threshold, self.auto_by_halting = self.trained_halt_threshold, False
        self.exit_threshold, self.min_confidence = DEFAULT_EXIT_THRESHOLD, DEFAULT_MIN_CONFIDENCE

    def get_text_config(self, decoder: bool | None = None, encoder: bool | None = None) -> PreTrainedConfig:
        return self.text_config.get_text_config(decoder=decoder, encoder=encoder)

    hidden_size = _of_backbone("hidden_size")
    vocab_size = _of_backbone("vocab_size")

    @property
    def position_limit(self) -> int | None:
        """How many positions the prompt, latents, cue and answer may take together."""
        text = self.get_text_config()
        rope = getattr(text, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":
            # Past this length the rotation changes, and keys that are already cached become wrong.
            return rope["original_max_position_embeddings"]
        return getattr(text, "max_position_embeddings", None)
