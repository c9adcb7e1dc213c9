"""One sequence in llama.cpp, fed with tokens and vectors, and its own sampler. Only this file calls its C API."""

import ctypes
import logging
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import llama_cpp as llama
import numpy as np
import torch
from torch import Tensor

from . import INSTALL

if not hasattr(llama, "llama_batch_ext_add_embd"):
    raise ImportError(f"llama-cpp-python {llama.__version__} cannot mix tokens and vectors; run: {INSTALL}")

logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
llama.llama_backend_init()

BATCH_TOKENS = 512
QUANTIZATIONS = {
    name.rpartition("MOSTLY_")[2].removeprefix("LLAMA_FTYPE_ALL_").lower(): value
    for name, value in vars(llama).items()
    if name.startswith(("LLAMA_FTYPE_MOSTLY_", "LLAMA_FTYPE_ALL_"))
}


def quantize(source: Path, target: Path, quantization: str) -> None:
    params = llama.llama_model_quantize_default_params()
    params.ftype = QUANTIZATIONS[quantization]
    if llama.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(params)):
        raise ValueError(f"llama.cpp could not quantize this model to {quantization}; try q8_0")


class Context:
    """A GGUF model and the cache of one sequence.

    Args:
        length: The most positions.
        is_exact: Keep the cache in float32 too, so that the logits are PyTorch's.
        vector_scale: What a vector is multiplied by on its way in. llama.cpp scales some families' vectors as if they
            were token embeddings.
    """

    def __init__(
        self,
        path: Path,
        length: int,
        is_exact: bool,
        vector_scale: float = 1.0,
        threads: int | None = None,
        gpu_layers: int = 0,
    ) -> None:
        model_params, params = llama.llama_model_default_params(), llama.llama_context_default_params()
        model_params.n_gpu_layers = gpu_layers
        if not (model := llama.llama_model_load_from_file(bytes(path), model_params)):
            raise OSError(f"llama.cpp could not load {path}; export it again, with the converter of this llama.cpp")
        params.n_ctx, params.n_batch, params.n_ubatch = length, BATCH_TOKENS, BATCH_TOKENS
        params.n_threads = params.n_threads_batch = self.threads = threads or torch.get_num_threads()
        if is_exact:
            params.type_k = params.type_v = llama.GGML_TYPE_F32
            params.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_DISABLED
        if not (context := llama.llama_init_from_model(model, params)):
            llama.llama_model_free(model)
            raise OSError(f"llama.cpp could not make a context of {length} positions; ask for fewer")
        self.pointer, self.batch = context, llama.llama_batch_ext_init(context)
        self.close = weakref.finalize(self, _free, model, context, self.batch)
        self.width, self.window = llama.llama_model_n_embd(model), llama.llama_model_n_swa(model)
        self.vocab_size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
        self.vector_scale, self.position = vector_scale, 0

    def rewind(self, position: int) -> None:
        """Forget all from `position` on. Recurrent layers cannot, and then start over: read `self.position`."""
        memory = llama.llama_get_memory(self.pointer)
        if not (position and llama.llama_memory_seq_rm(memory, 0, position, -1)):
            llama.llama_memory_clear(memory, False)
            position = 0
        self.position = position

    def feed(self, items: Sequence[int | Tensor], output: Literal["state", "logits"] | None = None) -> None:
        """Token ids and vectors `[D]`. The `output` at the last one can be read until the next call."""
        # With states on, llama.cpp runs the head at every position, so they are on only when one is wanted.
        llama.llama_set_embeddings(self.pointer, output == "state")
        for start in range(0, len(items), BATCH_TOKENS):
            llama.llama_batch_ext_clear(self.batch)
            for index, item in enumerate(part := items[start : start + BATCH_TOKENS]):
                if self._add(item) != index:
                    raise ValueError(f"llama.cpp refused the input at position {self.position + index}")
                llama.llama_batch_ext_set_pos(self.batch, index, (llama.llama_pos * 1)(self.position + index))
            is_last = start + len(part) == len(items)
            llama.llama_batch_ext_set_output_logits(self.batch, len(part) - 1, is_last and output is not None)
            if status := llama.llama_process(self.pointer, llama.LLAMA_PROCESS_TYPE_DECODE, self.batch):
                raise RuntimeError(f"llama.cpp failed to decode at position {self.position}, with status {status}")
            self.position += len(part)

    def _add(self, item: int | Tensor) -> int:
        if isinstance(item, int):
            return llama.llama_batch_ext_add_token(self.batch, 0, item)
        vector = (item.float() * self.vector_scale).contiguous()
        data = ctypes.cast(vector.data_ptr(), ctypes.POINTER(ctypes.c_float))
        return llama.llama_batch_ext_add_embd(self.batch, 0, llama.llama_embd(data, 1, len(vector)))

    def state(self) -> Tensor:
        """`[D]`, after the final norm."""
        return torch.tensor(np.ctypeslib.as_array(llama.llama_get_embeddings_ith(self.pointer, -1), (self.width,)))

    def logits(self) -> Tensor:
        return torch.tensor(np.ctypeslib.as_array(llama.llama_get_logits_ith(self.pointer, -1), (self.vocab_size,)))


def _free(model: int, context: int, batch: int) -> None:
    llama.llama_batch_ext_free(batch)
    llama.llama_free(context)
    llama.llama_model_free(model)


@dataclass(frozen=True)
class Sampling:
    """As in OpenAI's API. A temperature of 0 is greedy, and a `top_k` of 0 is off."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None


class Sampler:
    """Chooses the tokens of one reply. The penalties count its last `history` tokens."""

    def __init__(self, context: Context, sampling: Sampling, history: int) -> None:
        self.context, self.chain = context, llama.llama_sampler_chain_init(llama.llama_sampler_chain_default_params())
        weakref.finalize(self, llama.llama_sampler_free, self.chain)
        stages, penalties = [], (sampling.frequency_penalty, sampling.presence_penalty)
        if biases := [llama.llama_logit_bias(*entry) for entry in sampling.logit_bias.items()]:
            array = (llama.llama_logit_bias * len(biases))(*biases)
            stages.append(llama.llama_sampler_init_logit_bias(context.vocab_size, len(biases), array))
        if any(penalties):
            stages.append(llama.llama_sampler_init_penalties(context.vocab_size, history, 1.0, *penalties))
        if sampling.temperature:
            # The temperature comes first, as in Transformers.
            stages += [
                llama.llama_sampler_init_temp(sampling.temperature),
                llama.llama_sampler_init_top_k(sampling.top_k),
                llama.llama_sampler_init_top_p(sampling.top_p, 1),
                llama.llama_sampler_init_min_p(sampling.min_p, 1),
                llama.llama_sampler_init_dist(_seed(sampling.seed)),
            ]
        else:
            stages.append(llama.llama_sampler_init_greedy())
        for stage in stages:
            llama.llama_sampler_chain_add(self.chain, stage)

    def __call__(self) -> int:
        return llama.llama_sampler_sample(self.chain, self.context.pointer, -1)


def _seed(seed: int | None) -> int:
    """llama.cpp's default, the highest 32-bit number, means a random one."""
    return llama.LLAMA_DEFAULT_SEED if seed is None else seed % llama.LLAMA_DEFAULT_SEED
