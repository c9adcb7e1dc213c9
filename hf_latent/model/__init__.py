"""The code that ships inside a checkpoint.

Its files import only one another, torch, Transformers with its own dependencies, and peft when there are adapters. They
are saved flat, so a relative import must name a module, and not a package. Published code cannot be mended, so it
imports the internals of continuous batching only at their first use. tests/test_public_names.py lists every private
name of another library that the source uses.
"""

from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from .configuration_latent import LatentConfig
from .exits.gates import ExitGate
from .modeling_latent import LatentForCausalLM
from .pmps import PMPSLatentSupervisor

AutoConfig.register(LatentConfig.model_type, LatentConfig, exist_ok=True)
AutoModel.register(LatentConfig, LatentForCausalLM, exist_ok=True)
AutoModelForCausalLM.register(LatentConfig, LatentForCausalLM, exist_ok=True)

__all__ = ["ExitGate", "LatentConfig", "LatentForCausalLM", "PMPSLatentSupervisor"]
