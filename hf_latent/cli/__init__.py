"""The `hf-latent` command. Each verb parses its options, calls the library and prints."""

import logging
import os
import sys
from importlib import import_module

from hf_latent_command import answer_without_a_verb

from ..terminal import as_plain_text


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if (status := answer_without_a_verb(argv)) is not None:
        return status
    verb, *options = argv
    try:
        logging.basicConfig(format="%(message)s")
        import_module(f".{verb.replace('-', '_')}", __name__).run(options)
    except KeyboardInterrupt as interrupt:
        print(as_plain_text("; ".join(["hf-latent: interrupted", *interrupt.args])), file=sys.stderr)
        return 130
    except Exception as error:
        if os.environ.get("HF_LATENT_DEBUG"):
            raise
        expected = isinstance(error, ValueError | OSError | ImportError | FloatingPointError)
        message = str(error) if expected else f"{type(error).__name__}: {error} (HF_LATENT_DEBUG=1 shows where)"
        print(f"hf-latent: error: {as_plain_text(' '.join(message.split()))}", file=sys.stderr)
        return 1
    return 0
