"""The entry of `hf-latent`. It stands outside the package, which imports torch, so that its help comes at once."""

import difflib
import sys
from importlib import import_module, metadata

VERBS = {
    "demo": "train a tiny latent reasoner and a control, with no download",
    "data": "show how a file or Hub dataset is understood",
    "trace": "write reasoning traces for rows that have none",
    "train": "train a model from flags or a recipe",
    "compare": "train a latent model and its two baselines, and say which to use",
    "grpo": "train readable latents further, from answers or other rewards",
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


def answer_without_a_verb(argv: list[str]) -> int | None:
    """Print the help, the version, or that there is no such verb, and return the exit status. None for a verb."""
    word = argv[0] if argv else "--help"
    if word in VERBS:
        return None
    if word in ("-h", "--help", "--version"):
        print(metadata.version("hf-latent") if word == "--version" else USAGE)
        return 0
    hint = "".join(f" (did you mean {close}?)" for close in difflib.get_close_matches(word, VERBS, n=1))
    print(f"hf-latent: error: there is no verb {word!r}{hint}; choose from {', '.join(VERBS)}", file=sys.stderr)
    return 1


def main() -> int:
    status = answer_without_a_verb(sys.argv[1:])
    return import_module("hf_latent.cli").main() if status is None else status
