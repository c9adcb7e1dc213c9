"""A checkpoint's generation settings on another engine. Each is honoured there, or refused by name."""

from typing import Any

from transformers import GenerationConfig

from ..model.generation.plan import SPEED_OPTIONS, changed_options

SAMPLING = ("temperature", "top_k", "top_p", "min_p")
HONOURED = {*SAMPLING, "do_sample", "repetition_penalty", "max_new_tokens", "bos_token_id", "eos_token_id"}
# These change no token.
HARMLESS = {*SPEED_OPTIONS, "pad_token_id", "transformers_version", "_from_model_config", "return_dict_in_generate"}
HARMLESS |= {"output_scores", "output_logits", "compile_config", "disable_compile", "continuous_batching_config"}


def check_settings_carry_over(generation: GenerationConfig, engine: str) -> None:
    changed = changed_options(generation)
    overruled = {"max_length"} if generation.max_new_tokens else set()
    if refused := [f"{name}={changed[name]!r}" for name in sorted(changed.keys() - HONOURED - HARMLESS - overruled)]:
        raise ValueError(
            f"{engine} cannot honour this checkpoint's {', '.join(refused)}; remove that from generation_config.json"
        )


def sampling_of(generation: GenerationConfig, **options: float | None) -> dict[str, float]:
    """What `generate` would use with these `options`, in OpenAI's terms: a temperature of 0 is greedy."""
    stock = GenerationConfig._get_default_generation_params() | {"min_p": 0.0}
    names = (*SAMPLING, "repetition_penalty", "do_sample")
    sources = options, vars(generation), stock
    values: dict[str, Any] = {name: next(one[name] for one in sources if one.get(name) is not None) for name in names}
    if not values.pop("do_sample"):
        values |= {"temperature": 0.0, "top_k": options.get("top_k") or generation.top_k or 0}
    return values
