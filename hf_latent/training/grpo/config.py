"""`LatentGRPOConfig`, with the names of TRL's `GRPOConfig` where it has them."""

import math
from dataclasses import dataclass

from ...option import option
from ..arguments import BaseArguments, is_launched_with

SCALINGS = ("batch", "group", "none")


@dataclass
class LatentGRPOConfig(BaseArguments):
    """`TrainingArguments` for `LatentGRPOTrainer`. As in TRL, batch sizes count replies, and not questions.

    Args:
        output_dir, ...: Those of `TrainingArguments`.
        num_generations, ...: Each field below, as `hf-latent grpo --help` shows.
    """

    learning_rate: float = option(1e-4, "The peak rate.")
    per_device_train_batch_size: int = option(64, "Replies that one device samples and scores at once.")
    logging_steps: float = option(10, "Log this often: in updates, or as a share of the run.")
    num_generations: int = option(8, "Replies to each question, which are compared with one another.")
    temperature: float = option(1.0, "For the thoughts and the answer.")
    max_completion_length: int | None = option(None, "The most tokens of an answer. By default the checkpoint's.")
    beta: float = option(0.0, "The weight of the KL divergence from the starting checkpoint.")
    reward_weights: list[float] | None = option(None, "One for each reward function. By default 1.")
    scale_rewards: str = option("batch", "Whose standard deviation divides the advantages.", choices=SCALINGS)
    latent_cost: float = option(0.0, "Taken from the reward for each latent.")
    max_held_out_rows: int = option(500, "Without rows to evaluate on, a tenth are held out, up to this many.")

    @property
    def replies_per_update(self) -> int:
        return self.train_batch_size * self.gradient_accumulation_steps * self.world_size

    def check(self) -> None:
        super().check()
        if self.fsdp or is_launched_with("FSDP") or self.torch_compile:
            raise ValueError("LatentGRPOTrainer takes neither fsdp nor torch_compile; leave them out, and use DDP")
        least = {"num_generations": 2, "temperature": 0.01, "max_completion_length": 1}
        for name, low in (least | dict.fromkeys(("beta", "latent_cost", "max_held_out_rows"), 0)).items():
            if (value := getattr(self, name)) is not None and not low <= value < math.inf:
                raise ValueError(f"{name} is {value}, but must be {low} or more")
        if self.scale_rewards not in SCALINGS:
            raise ValueError(f"scale_rewards is {self.scale_rewards!r}, but must be one of {SCALINGS}")
        if self.replies_per_update % self.num_generations:
            raise ValueError(
                f"an update has {self.replies_per_update} replies, but needs a multiple of num_generations, which is "
                f"{self.num_generations}; change one, or per_device_train_batch_size"
            )
