"""Latents on vLLM. vLLM calls `register` in each of its processes, through the entry point `vllm.general_plugins`.

    prompt | opener START latents END cue | answer
           | every one a placeholder      |

After a prompt, the worker forces one placeholder token for each slot of the `ReplyLayout`, and feeds that slot's vector
in its place. So the scheduler, the prefix cache and preemption see ordinary tokens, which the scheduler then keeps out
of the reply. This builds on vLLM's internals, and so refuses a version that it was not tested with.
"""

TESTED_VERSIONS = ("0.36.0",)
# The architecture that an export names, for each family.
ARCHITECTURES = {
    "llama": "HfLatentLlama",
    "mistral": "HfLatentMistral",
    "qwen2": "HfLatentQwen2",
    "qwen3": "HfLatentQwen3",
    "gpt_neox": "HfLatentGPTNeoX",
}
# Without the plugin, vLLM would fall back on the family's plain model. This weight makes it stop, and says why.
GUARD_WEIGHT = "this_model_needs_the_hf_latent_plugin"
INSTALL = f"pip install vllm=={TESTED_VERSIONS[-1]}"


def register() -> None:
    """Other models run as before, on any version."""
    import vllm

    is_tested = vllm.__version__.partition("+")[0] in TESTED_VERSIONS
    for architecture in ARCHITECTURES.values():
        target = f"{__name__}.models:{architecture}" if is_tested else f"{__name__}.untested:UntestedVersion"
        vllm.ModelRegistry.register_model(architecture, target)
    if is_tested:
        from .checks import install_checks

        install_checks()
