"""Runs llama.cpp's converter, as `python convert.py CONVERTER ARGUMENTS...`, also on a tokenizer that it does not know.

Our runner takes its ids from the checkpoint's own tokenizer. So such a file is written without one, which stock
llama.cpp then refuses, and does not tokenize wrongly.
"""

import os
import runpy
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

NO_TOKENIZER = "hf_latent: written without a tokenizer"
# Stock llama.cpp would run a model without its latents. It stops at a tokenizer of this name, and shows the name.
SEAL = "this model needs its latents, so run its folder with hf-latent serve"
TOKENIZER_KEY, SEAL_VARIABLE, SEALED = "tokenizer.ggml.model", "HF_LATENT_SEAL", "hf_latent: sealed in place of "


def adapted(converter_class: Any) -> type:
    def set_gguf_parameters(self: Any) -> None:
        # The converter reads these under the names of Transformers 4.
        rope = self.hparams.get("rope_parameters") or {}
        legacy = {"n_ctx": self.hparams.get("n_positions"), "rotary_pct": rope.get("partial_rotary_factor")}
        self.hparams.update({name: value for name, value in legacy.items() if value and name not in self.hparams})
        converter_class.set_gguf_parameters(self)

    def set_vocab(self: Any) -> None:
        before = dict(self.gguf_writer.kv_data[0])
        try:
            converter_class.set_vocab(self)
        except Exception as error:  # Each family fails in its own way.
            print(f"{NO_TOKENIZER}: {error}")
            self.gguf_writer.kv_data[0] = before
            self.gguf_writer.add_tokenizer_model("none")
            if not any(key.endswith(".vocab_size") for key in before):
                self.gguf_writer.add_vocab_size(self.hparams["vocab_size"])
        if os.environ.get(SEAL_VARIABLE):
            print(f"{SEALED}{self.gguf_writer.kv_data[0].pop(TOKENIZER_KEY).value}")
            self.gguf_writer.add_tokenizer_model(SEAL)

    members = {
        "model_arch": converter_class.model_arch,
        "set_gguf_parameters": set_gguf_parameters,
        "set_vocab": set_vocab,
        # A backbone is saved without the layers that only draft tokens.
        "no_mtp": True,
    }
    return type(converter_class.__name__, (converter_class,), members)


if __name__ == "__main__":
    sys.argv = sys.argv[1:]
    sys.path[:1] = [str(Path(sys.argv[0]).parent), str(Path(sys.argv[0]).with_name("gguf-py"))]
    conversion: Any = import_module("conversion")
    find_class = conversion.get_model_class
    conversion.get_model_class = lambda *args, **kwargs: adapted(find_class(*args, **kwargs))
    runpy.run_path(sys.argv[0], run_name="__main__")
