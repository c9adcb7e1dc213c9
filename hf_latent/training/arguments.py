"""The trainers' arguments: what all refuse, and `LatentTrainingArguments`.

An argument whose default depends on the run is None until `plan_run` resolves it, in a copy. So it makes no difference
whether a value was passed, assigned, copied or parsed.
"""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields

from transformers import TrainingArguments

from ..option import option

CHOICES = {
    "latent_training": ("readable", "teacher_forced", "unrolled"),
    "pmps_target": ("embeddings", "shared"),
    "halt_target": ("correct", "steps"),
}
# The options of `TrainingArguments` that would do nothing here, or the wrong thing, each with its reason or remedy.
UNSUPPORTED = {
    "label_smoothing_factor": "the loss terms take no smoothing",
    "deepspeed": "use DDP or FSDP2",
    "use_liger_kernel": "the loss already takes the logits a chunk at a time",
    "liger_kernel_config": "the loss already takes the logits a chunk at a time",
    "parallelism_config": "use DDP or FSDP2",
    "debug": "the trainer already stops at the first loss term or gradient that is not finite",
    "batch_eval_metrics": "compute_metrics gets all the answers at once, as text",
    "bf16_full_eval": "evaluation runs in the precision of training, so use bf16",
    "fp16_full_eval": "evaluation runs in the precision of training, so use fp16",
}
# `accelerate launch` asks for these through the environment, and not through the arguments.
UNSUPPORTED_LAUNCHES = {
    "DEEPSPEED": "deepspeed",
    "MEGATRON_LM": "Megatron-LM",
    "PARALLELISM_CONFIG": "parallelism_config",
}


def is_launched_with(name: str) -> bool:
    return os.environ.get(f"ACCELERATE_USE_{name}", "").lower() in ("true", "1")


@dataclass
class BaseArguments(TrainingArguments):
    """What the arguments of our trainers share. A stock option that would be ignored is refused by name."""

    enable_jit_checkpoint: bool | None = option(
        None, "By default, SIGTERM saves at the next update and exits. If true, train() returns; if false, no save."
    )
    overwrite_output_dir: bool = option(False, "Replace the run that output_dir already holds.")

    def __post_init__(self) -> None:
        # Before the stock method acts on these.
        self._refuse_unsupported()
        super().__post_init__()
        self.check()

    def _refuse_unsupported(self) -> None:
        for name, reason in UNSUPPORTED.items():
            if getattr(self, name):
                raise ValueError(f"{name} is not supported by this trainer: {reason}. Leave it out")
        for name, kind in UNSUPPORTED_LAUNCHES.items():
            if is_launched_with(name):
                raise ValueError(
                    f"accelerate launch asks for {kind}, which this trainer does not support; use DDP or FSDP2"
                )

    def check(self) -> None:
        """Refuse bad values, and set what follows from the others. A trainer does it again, for assigned ones."""
        self._refuse_unsupported()
        self._check_options_that_partly_work()
        # The collator reads the rows.
        self.remove_unused_columns = False
        # The trainer stops at a loss that is not finite, and this filter would sync with the device to look for one.
        self.logging_nan_inf_filter = False
        # Each rank pads its own batch, so none can be handed out by the first.
        self.accelerator_config.dispatch_batches = False
        self.dataloader_pin_memory = self.dataloader_pin_memory and self.device.type != "cpu"

    def _check_options_that_partly_work(self) -> None:
        if others := set(self.include_for_metrics) - {"inputs"}:
            raise ValueError(
                f"include_for_metrics has {sorted(others)}, but this trainer can include only 'inputs'; the loss is "
                "reported as eval_loss"
            )
        if self.length_column_name != "length":
            raise ValueError("length_column_name is not supported by this trainer, which measures the rows itself")
        if not self.average_tokens_across_devices and self.world_size > 1:
            raise ValueError("average_tokens_across_devices is false, but this trainer always counts over all ranks")
        # The checkpointing here is always of this kind, so asking for it is harmless.
        done = {"use_reentrant": False, "every_n_layers": 1, "offload": False, "preserve_rng_state": True}
        if asked := {
            k: v for k, v in (self.activation_checkpointing_kwargs or {}).items() if (k, v) not in done.items()
        }:
            raise ValueError(
                f"activation_checkpointing_kwargs has {asked}, but this trainer checkpoints every layer, without "
                "reentry or offloading; leave it out"
            )

    @property
    def chooses_optimizer(self) -> bool:
        """Whether these arguments name an optimizer other than the stock AdamW."""
        return self.optim != TrainingArguments.optim or bool(self.optim_args or self.optim_target_modules)


class ChosenShare(float):
    """A share of warm-up that the plan chose. It is rounded down, or a short run would begin at a rate of 0."""


@dataclass
class LatentTrainingArguments(BaseArguments):
    """`TrainingArguments`, plus a weight for each loss term. A weight of 0 skips the term and freezes its modules.

    Args:
        output_dir, ...: Those of `TrainingArguments`. The trainer chooses the optimizer's settings that are left out.
        answer_weight, ...: Each field below, whose help text says what it does, as `hf-latent train --help` shows.
    """

    learning_rate: float = option(
        None,
        "The peak rate. By default 1.5e-3 for LoRA with Muon, 3e-4 to 2e-3 for readable latents, and 5e-5 without "
        "LoRA; less on a wide model, or in a short run on a trained one.",
    )
    per_device_eval_batch_size: int = option(
        None, "Held-out rows to answer at once. By default four times the training batch, from 8 to 32."
    )
    warmup_steps: float = option(None, "Updates of warm-up, or their share. By default 0.03 with LoRA, else 0.")
    adam_beta2: float = option(None, "AdamW's second beta. By default 0.98 with LoRA, else 0.999.")

    eval_strategy: str = option(
        None, "no, steps or epoch. By default 100 held-out rows are scored after each tenth of the run."
    )

    answer_weight: float = option(1.0, "Cross-entropy of the answer after the latents.")
    teacher_weight: float = option(1.0, "Cross-entropy of the written steps, the cue and the answer.")
    distill_weight: float = option(
        None, "Pulls each layer's state before the answer towards the teacher's. By default 1 when unrolled."
    )
    pmps_weight: float = option(
        None, "Ties latents to chain tokens through prototypes. By default 0.1, 3 with teacher forcing, 0.5 unrolled."
    )
    step_target_weight: float = option(
        None,
        "Ties latent i to the tokens of step i. By default 3 with teacher forcing, and 1 when unrolled. "
        "Raise it if the controls score as well as the latents.",
    )
    gate_weight: float = option(0.1, "Trains the exit gates and maps, without moving the backbone.")
    decisiveness_weight: float = option(None, "Pushes the gates' confidence away from 0.5. By default 0.")
    exit_weight: float = option(0.0, "Teaches the backbone's early layers to finish easy tokens.")
    skip_weight: float = option(
        0.0, "Teaches the backbone to mark safe exits, and to stay accurate when layers are skipped."
    )
    halt_weight: float = option(
        None, "Trains halting. By default 0.5, but 0 for unrolled latents that are parallel or have no step targets."
    )
    latent_exit_weight: float = option(
        None, "Trains latent_exits. By default 0.5 when readable, 3 with teacher forcing, and 0.1 when unrolled."
    )
    codi_answer_weight: float = option(0.0, "CODI's own answer term, which also covers the cue.")
    codi_distill_weight: float = option(0.0, "CODI's own distillation term.")
    sim_cot_weight: float = option(0.0, "SIM-CoT: a copy of the backbone writes step i from latent i alone.")
    coconut_weight: float = option(0.0, "Coconut's curriculum: latents replace the first steps, stage by stage.")
    coconut_latents_per_step: int = option(1, "How many latents replace one written step.")
    coconut_writes_rest: bool = option(False, "End with a model that writes the steps which its latents do not cover.")
    drop_last_step: bool | None = option(
        None,
        "Leave the last step, which gives the answer away, out of the teacher's chain. By default when distilling.",
    )
    step_decay: float = option(
        None,
        "A step target's weight falls by this factor per token back from the step's end. By default 1 with teacher "
        "forcing, and 0.7 when unrolled. Under 1, it can miss a result that filler follows.",
    )
    pmps_target: str = option(
        None,
        "Where PMPS gets the chain's codes. By default from its tokens' embeddings, which cannot collapse; "
        "`shared` is the paper's way, through the projector and prototypes that are being trained.",
        choices=CHOICES["pmps_target"],
    )
    halt_target: str = option(
        None,
        "When the halting head should say ready: once a row's `steps` are done, the default with teacher forcing; or "
        "only once it is `correct`: that its answer is right when unrolled, else that its chain has fitted.",
        choices=CHOICES["halt_target"],
    )
    position_bias_start: float = option(50.0, "PMPS's position bias at the first update.")
    position_bias_ratio: float = option(1.0, "The share of the updates over which the position bias falls to 0.")
    exit_sample_size: int = option(8, "How many tokens of each row and branch train the exits.")
    max_length: int = option(1024, "Rows with more tokens are dropped and counted. Never above the position limit.")
    max_dropped_ratio: float = option(0.05, "Dropping a larger share of the rows is an error.")
    max_new_tokens: int | None = option(
        None, "The limit for generated answers, saved with the model. By default it fits the longest training target."
    )
    eval_generation_rows: int | None = option(None, "Generate answers for only this many held-out rows; 0 for none.")
    max_held_out_rows: int = option(
        None, "Without rows to evaluate on, a tenth of the training rows are held out, up to this many. By default 500."
    )
    disable_dropout: bool | None = option(None, "Turn the backbone's own dropout off. By default with LoRA.")
    use_muon: bool | None = option(
        None, "Muon for the hidden matrices, and AdamW for the rest. By default with LoRA, unless under FSDP."
    )
    example_question: str | None = option(
        None,
        "For the usage example on the model card, which is public. By default a placeholder, or a generated task's.",
    )
    logging_steps: float = option(10, "Log the loss terms this often: in updates, or as a share of the run.")

    latent_training: str = option(
        None,
        "`readable` latents each encode a few tokens of the chain; `teacher_forced` ones each stand for a step; "
        "`unrolled` makes each from the one before. A checkpoint keeps its own. A new model's are readable, unless "
        "the run says why not.",
        choices=CHOICES["latent_training"],
    )
    chunk_weight: float = option(None, "Readable latents: trains the chunk decoder and its gate. By default 0.5.")
    pmps_delay: float = option(
        None, "Readable latents: the share of the updates in which PMPS does not yet move the backbone. By default 0.5."
    )
    chunk_threshold: float | None = option(
        None, "Readable latents: the threshold to answer at. By default it is measured on held-out rows at the end."
    )
    tokens_per_latent: int = option(
        None,
        "Teacher forcing: a step with more tokens gets several latents. By default 16, or 8 if steps are long. "
        "Lower it if loss/step_target stays flat.",
    )
    next_latent_weight: float = option(None, "Teacher forcing: the state before a latent predicts it. By default 1.")
    commitment_weight: float = option(
        None,
        "Teacher forcing: the step encoder drops what cannot be predicted. By default 0.5. If loss/next_latent is "
        "near 0 and loss/answer high, it has dropped what the steps say: lower this, or train for longer.",
    )
    latent_noise: float = option(
        None, "Teacher forcing: noise on the given latents, as a share of their spread. By default 0.3."
    )
    written_chain_interval: int = option(
        None, "Teacher forcing: one update in this many, by default 8, trains the written chain."
    )

    def __post_init__(self) -> None:
        # The stock checks need values.
        stand_ins = {
            name: value for name, value in (("eval_strategy", "no"), ("warmup_steps", 0)) if getattr(self, name) is None
        }
        self.__dict__.update(stand_ins)
        super().__post_init__()
        self.__dict__.update(dict.fromkeys(stand_ins))

    def check(self) -> None:
        super().check()
        for name, choices in CHOICES.items():
            if getattr(self, name) not in (None, *choices):
                raise ValueError(f"{name} is {getattr(self, name)!r}, but must be one of {choices}")
        for name, (low, high) in RANGES.items():
            if (value := getattr(self, name)) is not None and not (low <= value <= high and math.isfinite(value)):
                allowed = f"{low} or more" if high == math.inf else f"between {low} and {high}"
                remedy = "; to train no written chain, set teacher_weight to 0" * (name == "written_chain_interval")
                raise ValueError(f"{name} is {value}, but must be {allowed}{remedy}")
        if self.prediction_loss_only:
            self.eval_generation_rows = 0
        if self.eval_generation_rows == 0 and str(self.metric_for_best_model).endswith("accuracy"):
            raise ValueError(
                "metric_for_best_model needs generated answers, but eval_generation_rows is 0 or prediction_loss_only "
                "is set"
            )
        if self.use_muon and self.chooses_optimizer:
            raise ValueError("use_muon would ignore optim, optim_args and optim_target_modules; leave one side out")
        # As the stock constructor does, for values that were assigned after it.
        self.torch_compile = bool(self.torch_compile or self.torch_compile_backend or self.torch_compile_mode)
        if self.eval_strategy == "steps":
            self.eval_steps = self.eval_steps or self.logging_steps

    def fill(self, values: Mapping[str, object]) -> None:
        """Give each unset argument its entry in `values`."""
        for name, value in values.items():
            if getattr(self, name) is None:
                is_share = name == "warmup_steps" and isinstance(value, float) and value < 1
                setattr(self, name, ChosenShare(value) if is_share else value)  # type: ignore[arg-type]

    @property
    def eval_batch_size(self) -> int:
        """Answering keeps no activations, and a small batch makes it as slow as the training."""
        if self.per_device_eval_batch_size is None:
            return min(max(4 * self.per_device_train_batch_size, 8), 32)
        return super().eval_batch_size

    def get_warmup_steps(self, num_training_steps: int) -> int:
        if isinstance(self.warmup_steps, ChosenShare):
            return int(self.warmup_steps * num_training_steps)
        return super().get_warmup_steps(num_training_steps)


WEIGHTS = tuple(field.name for field in fields(LatentTrainingArguments) if field.name.endswith("_weight"))
RANGES: dict[str, tuple[float, float]] = {
    **dict.fromkeys((*WEIGHTS, "position_bias_start", "eval_generation_rows", "latent_noise"), (0, math.inf)),
    "max_held_out_rows": (0, math.inf),
    **dict.fromkeys(("step_decay", "position_bias_ratio", "pmps_delay", "max_dropped_ratio"), (0, 1)),
    "chunk_threshold": (0, 1),
    **dict.fromkeys(("exit_sample_size", "max_length", "max_new_tokens", "tokens_per_latent"), (1, math.inf)),
    "written_chain_interval": (2, math.inf),
}
# Those that shape a run's weights, and that its plan may resolve. A training checkpoint records them.
PLANNED = tuple(
    field.name
    for field in fields(LatentTrainingArguments)
    if field.name in LatentTrainingArguments.__annotations__
    and field.default is None
    and field.name not in ("eval_strategy", "eval_generation_rows", "max_new_tokens", "example_question")
)
