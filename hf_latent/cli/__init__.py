"""The `hf-latent` command. Each verb parses its options, calls the library and prints."""

import difflib
import logging
import os
import sys
from importlib import import_module

from ..version import __version__
from .terminal import as_plain_text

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


def main(argv: list[str] | None = None) -> int:
    verb, *options = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if verb in ("-h", "--help", "--version"):
        print(__version__ if verb == "--version" else USAGE)
        return 0
    try:
        if verb not in VERBS:
            hint = "".join(f" (did you mean {close}?)" for close in difflib.get_close_matches(verb, VERBS, n=1))
            raise ValueError(f"there is no verb {verb!r}{hint}; choose from {', '.join(VERBS)}")
        logging.basicConfig(format="%(message)s")
        import_module(f".{verb.replace('-', '_')}", __name__).run(options)
    except KeyboardInterrupt:
        print("hf-latent: interrupted", file=sys.stderr)
        return 130
    except Exception as error:
        if os.environ.get("HF_LATENT_DEBUG"):
            raise
        expected = isinstance(error, ValueError | OSError | ImportError | FloatingPointError)
        message = str(error) if expected else f"{type(error).__name__}: {error} (HF_LATENT_DEBUG=1 shows where)"
        print(f"hf-latent: error: {as_plain_text(' '.join(message.split()))}", file=sys.stderr)
        return 1
    return 0
