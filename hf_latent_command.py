"""The entry of `hf-latent`. It stands outside the package, which imports torch, so that its help comes at once."""

import sys
from importlib import import_module, metadata

VERBS = {
    "demo": "train a tiny latent reasoner and a control, with no download",
    "data": "show how a file or Hub dataset is understood",
    "trace": "write reasoning traces for rows that have none",
    "train": "train a model from flags or a recipe",
    "compare": "train a latent model and its two baselines, and say which to use",
    "train-exits": "train exits that draft for a model which stays as it is",
    "eval": "score checkpoints, and test whether their latents matter",
    "generate": "answer questions",
    "inspect": "show what the latents and exits do, as a page",
    "calibrate": "choose exit and halting thresholds for a tolerance",
    "export": "write a checkpoint for llama.cpp, vLLM or other tools, or import CODI's",
    "serve": "serve a GGUF export to OpenAI clients",
}
USAGE = "\n".join(
    [
        "usage: hf-latent VERB [options]\n\nTeach a language model to reason without writing its reasoning out.\n",
        *(f"  {verb:<12} {summary}" for verb, summary in VERBS.items()),
        "\nStart with `hf-latent demo`. `hf-latent VERB --help` has examples. HF_LATENT_DEBUG=1 shows tracebacks.",
    ]
)


def about(argv: list[str]) -> str | None:
    """The help or the version, if `argv` asks for one."""
    if argv[:1] == ["--version"]:
        return metadata.version("hf-latent")
    return USAGE if not argv or argv[0] in ("-h", "--help") else None


def main() -> int:
    if text := about(sys.argv[1:]):
        print(text)
        return 0
    return import_module("hf_latent.cli").main()
