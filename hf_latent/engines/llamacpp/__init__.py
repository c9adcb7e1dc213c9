"""Latents on llama.cpp: the GGUF export, its runner, and its server. All of it needs the extra `gguf`."""

from importlib.util import find_spec

INSTALL = "pip install 'llama-cpp-python>=0.3.38,<0.4' gguf sentencepiece protobuf fastapi uvicorn llguidance"


def require(*modules: str) -> None:
    if missing := [name for name in modules if find_spec(name) is None]:
        raise ImportError(
            f"GGUF exports need {', '.join(missing)}, from hf-latent's extra `gguf`. In a clone, run "
            f"`make install-gguf`, which also fetches the converter; elsewhere, run: {INSTALL}"
        )


require("llama_cpp")
