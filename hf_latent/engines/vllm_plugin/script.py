"""`Script`: what the server's front, its scheduler and its workers must all know about an export."""

import functools
import re
from dataclasses import dataclass
from typing import Any

import torch
from transformers import GenerationConfig

from ...model import LatentConfig
from ...model.generation.prompts import plan_reply
from ...model.latents.layout import ReplyLayout
from ...model.latents.options import ReasoningOptions
from ..exported import SUBFOLDER, read_record

# Before a request's id, it tells the workers that the request has ended for good, and was not only preempted.
ENDED = "\0ended:"
# Likewise, that it will come back to write its chain, and must not think again.
RESTARTED = "\0restarted:"
# The ids of warm-up requests begin so. They end without the scheduler, and so without a mark.
WARM_UP = re.compile(r"(_\w+)?_warmup_")
# The key under which an output carries a reply's thoughts, confidence and flags from the scheduler to the front.
FINDINGS = "hf_latent"


@dataclass(frozen=True)
class Script:
    """`placeholder` stands for a slot. It lies past the tokenizer's vocabulary, so no text gives it."""

    config: LatentConfig
    generation_config: GenerationConfig
    options: ReasoningOptions
    placeholder: int

    def options_for(self, params: Any) -> ReasoningOptions:
        """Those of a request with these `SamplingParams`. A bad `chunk_threshold` is refused."""
        asked = (params.extra_args or {}).get("chunk_threshold")
        return ReasoningOptions.resolve(self.config, {"chunk_threshold": asked})

    def layout_after(self, prompt: list[int]) -> ReplyLayout:
        """It has no latents after a closed think block. A prefilled reply is refused."""
        return plan_reply(self.config, self.options, torch.tensor([prompt]))[1]

    def layout_in_worker(self, prompt: list[int]) -> ReplyLayout:
        """The front has refused every bad prompt but those of vLLM's warm-up, which are the ids 0, 1 and so on."""
        try:
            return self.layout_after(prompt)
        except ValueError:
            return self.config.reply_layout()


def hub_of(model_config: Any) -> dict[str, Any]:
    return {"revision": model_config.revision, "token": model_config.hf_token}


def script_of(model_config: Any) -> Script:
    return _read(model_config.model, **hub_of(model_config))


@functools.cache
def _read(source: str, **hub: Any) -> Script:
    if (record := read_record(source, hub)) is None:
        raise ValueError(f"{source} lacks its subfolder {SUBFOLDER}; copy the whole export")
    config, generation = (
        kind.from_pretrained(source, subfolder=SUBFOLDER, **hub) for kind in (LatentConfig, GenerationConfig)
    )
    return Script(config, generation, ReasoningOptions.resolve(config, {}), record["placeholder"])
