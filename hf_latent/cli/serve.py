"""Serve a GGUF export to OpenAI clients, with llama.cpp.

hf-latent serve small
hf-latent serve small --port 8080 --threads 4
"""

import logging
import os
from dataclasses import dataclass
from pathlib import Path

from ..engines.opening import check_exists
from ..option import option
from ..terminal import say, say_if_nothing_is_familiar
from .options import options_set
from .parser import Parser

logger = logging.getLogger(__name__)

LOOPBACK, KEY_VARIABLE = "127.0.0.1", "HF_LATENT_API_KEY"


@dataclass
class ServeOptions:
    host: str = option(LOOPBACK, f"0.0.0.0 lets other machines in; then set {KEY_VARIABLE}, which clients must send.")
    port: int = option(8000, "The port.")
    name: str | None = option(None, "The model's name in replies. By default the folder's.")
    context_length: int | None = option(
        None, "The most positions of a prompt and its reply. By default the model's own."
    )
    threads: int | None = option(None, "By default one for each core.")
    gpu_layers: int = option(0, "How many layers go to a GPU, if llama.cpp was built for one; -1 for all.")
    revision: str | None = option(None, "A branch, tag or commit of an export on the Hub.")


def run(argv: list[str]) -> None:
    parser = Parser("serve", __doc__, ServeOptions)
    parser.add_argument("folder", help="What `hf-latent export --form gguf` wrote: a folder or a Hub id.")
    given_args, options = parser.parse(argv)
    if not 0 <= options.port < 2**16 or (options.threads is not None and options.threads < 1):
        raise ValueError("port must be from 0 to 65535, and threads 1 or more")
    check_exists(given_args.folder)  # Before the user is sent to compile llama.cpp.
    from ..engines.llamacpp import require

    require("fastapi", "uvicorn", "llguidance")
    import uvicorn

    from ..engines.llamacpp.runner import LlamaCppEngine
    from ..engines.llamacpp.server import create_app

    settings = options_set(options, "context_length", "threads", "gpu_layers", "revision")
    engine, key = LlamaCppEngine(given_args.folder, reuses_prefix=True, **settings), os.environ.get(KEY_VARIABLE)
    if options.host not in (LOOPBACK, "localhost", "::1") and not key:
        logger.warning(
            "anyone who can reach %s can use this model; set %s to ask for a key", options.host, KEY_VARIABLE
        )
    name = options.name or Path(given_args.folder).resolve().name
    say_if_nothing_is_familiar(engine.config)
    app = create_app(engine, name, key or None)
    say(f"Serving {name} at /v1/chat/completions and /v1/completions, on port {options.port}; --port chooses another.")
    uvicorn.run(app, host=options.host, port=options.port)
