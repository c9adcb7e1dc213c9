"""The `hf-latent` command. Each verb parses its options, calls the library and prints."""

import difflib
import logging
import os
import sys
from importlib import import_module

from hf_latent_command import VERBS, about

from .terminal import as_plain_text


def main(argv: list[str] | None = None) -> int:
    if text := about(argv := sys.argv[1:] if argv is None else argv):
        print(text)
        return 0
    verb, *options = argv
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
