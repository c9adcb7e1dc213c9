"""`Engine`: a loaded model that answers questions, whatever runs it."""

from abc import ABC, abstractmethod
from functools import partial
from typing import Any

from transformers import GenerationConfig, PreTrainedTokenizerBase

from ..evaluation.controls import Rows
from ..evaluation.predicting import Prediction
from ..evaluation.scoring import Scorer
from ..evaluation.verdict import judge_latents
from ..model import LatentConfig

# Each kind of model, as a table or a sentence names it.
KINDS = {"latent": "latent", "chain": "chain-only", "answer_only": "answer-only", "plain": "plain"}


def kind_of(config: LatentConfig) -> str:
    """One of `KINDS`. A model with latents is never "chain": its written chain shares their weights and updates."""
    if config.num_latent_steps:
        return "latent"
    if config.exit_map == "attention" and not config.cue and config.reasoning != "explicit":
        return "plain"  # A causal LM that has only been given exits.
    return "chain" if config.reasoning == "explicit" else "answer_only"


class Engine(ABC):
    """A loaded model.

    Attributes:
        config, generation_config, tokenizer: How it reasons, writes and reads.
        kind: One of `KINDS`.
        runs_on: The engine and the precision. Only times that share this can be compared.
        hardware: The device's name.
        run: Its `results.json`, if a trainer wrote one.
    """

    config: LatentConfig
    generation_config: GenerationConfig
    tokenizer: PreTrainedTokenizerBase
    kind: str
    runs_on: str
    hardware: str
    run: dict[str, Any]

    @abstractmethod
    def predict(self, rows: Rows, batch_size: int = 16, **options: Any) -> list[Prediction]:
        """As `evaluation.predict`."""

    def judge_latents(self, rows: Rows, scorer: Scorer, batch_size: int = 16) -> dict[str, Any]:
        answer = partial(self.predict, batch_size=batch_size, do_sample=False)
        return judge_latents(answer, self.config, rows, scorer)
