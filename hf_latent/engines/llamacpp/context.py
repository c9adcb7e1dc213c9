"""One sequence in llama.cpp, fed with tokens and vectors, and its own sampler. Only this file calls its C API."""

import ctypes
import logging
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import llama_cpp as llama
import torch
from torch import Tensor

from . import INSTALL

if not hasattr(llama, "llama_batch_ext_add_embd"):
    raise ImportError(f"llama-cpp-python {llama.__version__} cannot mix tokens and vectors; run: {INSTALL}")

NOTICES = logging.getLogger("llama-cpp-python")
NOTICES.setLevel(logging.ERROR)
llama.llama_backend_init()

BATCH_TOKENS, LEAST_LENGTH = 512, 1024
# Below this, dividing the logits by a temperature overflows, and sampling is greedy in all but name.
LEAST_TEMPERATURE = 1e-5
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
        is_exact: Keep the cache in float32 too, so that the logits are PyTorch's.
        vector_scale: What a vector is multiplied by on its way in. llama.cpp scales some families' vectors as if they
            were token embeddings.
        skips_head: Whether a pass that gives a state gives no logits, which saves the LM head.
        overrides: Values of the file's metadata, in place of its own.

    Attributes:
        row: Which of the last pass's logits are read, counted back from -1.
    """

    def __init__(
        self,
        path: Path,
        is_exact: bool,
        vector_scale: float = 1.0,
        threads: int | None = None,
        gpu_layers: int = 0,
        skips_head: bool = False,
        overrides: Mapping[str, str] | None = None,
    ) -> None:
        model_params, params = llama.llama_model_default_params(), llama.llama_context_default_params()
        # The last stays empty, to end the list.
        entries = (llama.llama_model_kv_override * (len(overrides := overrides or {}) + 1))()
        for entry, (key, value) in zip(entries, overrides.items(), strict=False):
            entry.tag, entry.key, entry.value.val_str = llama.LLAMA_KV_OVERRIDE_TYPE_STR, key.encode(), value.encode()
        model_params.n_gpu_layers, model_params.kv_overrides = gpu_layers, entries
        if not (model := llama.llama_model_load_from_file(bytes(path), model_params)):
            raise OSError(f"llama.cpp could not load {path}; export it again, with the converter of this llama.cpp")
        params.n_batch = params.n_ubatch = BATCH_TOKENS
        params.n_threads = params.n_threads_batch = self.threads = threads or torch.get_num_threads()
        if is_exact:
            params.type_k = params.type_v = llama.GGML_TYPE_F32
            params.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_DISABLED
        if skips_head:
            params.pooling_type = llama.LLAMA_POOLING_TYPE_LAST
        self.model, self.params, self.skips_head, self.handles = model, params, skips_head, list[int]()
        self.close = weakref.finalize(self, _free, self.handles, model)
        self.width, self.window = llama.llama_model_n_embd(model), llama.llama_model_n_swa(model)
        self.vocab_size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
        self.can_rewind = not (llama.llama_model_is_recurrent(model) or llama.llama_model_is_hybrid(model))
        self.vector_scale, self.position, self.length, self.row = vector_scale, 0, 0, -1

    def reserve(self, length: int) -> None:
        """Have room for that many positions. A cache is allocated whole, so it grows on need, and is then empty."""
        if length <= self.length:
            return
        _free(self.handles)
        self.params.n_ctx, self.position, self.length = max(LEAST_LENGTH, 2 ** (length - 1).bit_length()), 0, 0
        # It would warn of the pooling, and of room for more positions than the model has, which are never used.
        NOTICES.setLevel(logging.CRITICAL)
        context = llama.llama_init_from_model(self.model, self.params)
        NOTICES.setLevel(logging.ERROR)
        if not context:
            raise OSError(f"llama.cpp could not make a context of {self.params.n_ctx} positions; ask for fewer")
        self.handles += [context, llama.llama_batch_ext_init(context)]
        (self.pointer, self.batch), self.length = self.handles, self.params.n_ctx

    def rewind(self, position: int) -> None:
        """Forget all from `position` on. Recurrent layers cannot, and then start over: read `self.position`."""
        memory = llama.llama_get_memory(self.pointer)
        if not (position and llama.llama_memory_seq_rm(memory, 0, position, -1)):
            llama.llama_memory_clear(memory, False)
            position = 0
        self.position = position

    def feed(
        self, items: Sequence[int | Tensor], output: Literal["state", "logits"] | None = None, count: int = 1
    ) -> None:
        """Token ids and vectors `[D]`. The `output` at the last one, or the last `count` logits, can then be read."""
        # With states on, llama.cpp computes an output at every position, so they are on only when one is wanted.
        llama.llama_set_embeddings(self.pointer, output == "state")
        self.row = -count
        for start in range(0, len(items), BATCH_TOKENS):
            llama.llama_batch_ext_clear(self.batch)
            for index, item in enumerate(part := items[start : start + BATCH_TOKENS]):
                if self._add(item) != index:
                    raise ValueError(f"llama.cpp refused the input at position {self.position + index}")
                # Families with M-RoPE read a vector's time, row, column and a fourth position. Others read the first.
                llama.llama_batch_ext_set_pos(self.batch, index, (llama.llama_pos * 4)(*[self.position + index] * 3))
                if output is not None and start + index >= len(items) - count:
                    llama.llama_batch_ext_set_output_logits(self.batch, index, True)
            if status := llama.llama_process(self.pointer, llama.LLAMA_PROCESS_TYPE_DECODE, self.batch):
                raise RuntimeError(f"llama.cpp failed to decode at position {self.position}, with status {status}")
            self.position += len(part)

    def _add(self, item: int | Tensor) -> int:
        if isinstance(item, int):
            return llama.llama_batch_ext_add_token(self.batch, 0, item)
        vector = (item.float() if self.vector_scale == 1 else item.float() * self.vector_scale).contiguous()
        data = ctypes.cast(vector.data_ptr(), ctypes.POINTER(ctypes.c_float))
        return llama.llama_batch_ext_add_embd(self.batch, 0, llama.llama_embd(data, 1, len(vector)))

    def state(self) -> Tensor:
        """`[D]`, after the final norm."""
        read, index = (llama.llama_get_embeddings_seq, 0) if self.skips_head else (llama.llama_get_embeddings_ith, -1)
        return _view(read(self.pointer, index), self.width).clone()

    def logits(self) -> Tensor:
        return self.live_logits().clone()

    def live_logits(self) -> Tensor:
        """`[V]`, in llama.cpp's own memory: the sampler sees a change to them, and the next pass replaces them."""
        return _view(llama.llama_get_logits_ith(self.pointer, self.row), self.vocab_size)


def _view(pointer: object, size: int) -> Tensor:
    address = ctypes.cast(pointer, ctypes.c_void_p).value  # type: ignore[arg-type]
    return torch.frombuffer((ctypes.c_float * size).from_address(address or 0), dtype=torch.float32)


def _free(handles: list[int], model: int | None = None) -> None:
    """A context and its batch, if there are any."""
    if handles:
        llama.llama_batch_ext_free(handles.pop())
        llama.llama_free(handles.pop())
    if model:
        llama.llama_model_free(model)


@dataclass(frozen=True)
class Sampling:
    """As in OpenAI's API. A temperature of 0 is greedy, and a `top_k` of 0 or less is off."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None

    @property
    def is_greedy(self) -> bool:
        return self.temperature < LEAST_TEMPERATURE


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
        if not sampling.is_greedy:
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
        return llama.llama_sampler_sample(self.chain, self.context.pointer, self.context.row)


def _seed(seed: int | None) -> int:
    """llama.cpp's default, the highest 32-bit number, means a random one."""
    return llama.LLAMA_DEFAULT_SEED if seed is None else seed % llama.LLAMA_DEFAULT_SEED
