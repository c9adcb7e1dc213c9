"""The code that ships inside a checkpoint. Its files import only one another, so they can be saved flat."""

from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from .configuration_latent import LatentConfig
from .exits.gates import ExitGate
from .modeling_latent import LatentForCausalLM
from .pmps import PMPSLatentSupervisor

AutoConfig.register(LatentConfig.model_type, LatentConfig, exist_ok=True)
AutoModel.register(LatentConfig, LatentForCausalLM, exist_ok=True)
AutoModelForCausalLM.register(LatentConfig, LatentForCausalLM, exist_ok=True)

__all__ = ["ExitGate", "LatentConfig", "LatentForCausalLM", "PMPSLatentSupervisor"]
