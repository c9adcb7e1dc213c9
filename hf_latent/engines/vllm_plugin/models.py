"""vLLM's own model for each family, with `LatentModelState` as its state."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from vllm.model_executor.models.llama import LlamaForCausalLM
from vllm.model_executor.models.mistral import MistralForCausalLM
from vllm.model_executor.models.qwen3 import Qwen3ForCausalLM
from vllm.model_executor.models.transformers import TransformersForCausalLM

from . import GUARD_WEIGHT


class ThinksInLatents:
    @staticmethod
    def get_model_state_cls() -> type:
        from .state import LatentModelState

        return LatentModelState

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> Any:
        stock: Any = super()
        return stock.load_weights(entry for entry in weights if entry[0] != GUARD_WEIGHT)


class HfLatentLlama(ThinksInLatents, LlamaForCausalLM):
    pass


class HfLatentMistral(ThinksInLatents, MistralForCausalLM):
    pass


class HfLatentQwen3(ThinksInLatents, Qwen3ForCausalLM):
    pass


class OnTransformers(ThinksInLatents, TransformersForCausalLM):
    """vLLM runs these families by Transformers' code, and finds their head and weights' names by `architecture`."""

    architecture: str

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        config = vllm_config.model_config.hf_config
        config.architectures = [config.architectures[0], self.architecture]
        super().__init__(vllm_config=vllm_config, prefix=prefix)


class HfLatentQwen2(OnTransformers):
    architecture = "Qwen2ForCausalLM"


class HfLatentGPTNeoX(OnTransformers):
    architecture = "GPTNeoXForCausalLM"
