"""What an export's architecture stands for in a vLLM that the plugin was not tested with."""

from importlib.metadata import version

from torch import Tensor, nn

from . import INSTALL, TESTED_VERSIONS


class UntestedVersion(nn.Module):
    """It has the methods by which vLLM knows a language model, so that this error is the one that the user sees."""

    def __init__(self, *, vllm_config: object, prefix: str = "") -> None:
        raise ValueError(
            f"hf_latent's plugin is tested with vLLM {', '.join(TESTED_VERSIONS)}, and could answer wrongly on vLLM "
            f"{version('vllm')}; run: {INSTALL}"
        )

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, input_ids: Tensor, positions: Tensor) -> Tensor:
        raise NotImplementedError

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        raise NotImplementedError
