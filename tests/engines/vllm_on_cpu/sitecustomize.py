"""With this folder on PYTHONPATH, the Python of vLLM's CUDA wheel runs on a CPU, in every process that it starts.

The scheduler, the prefix cache, the model runner and the sampler are vLLM's own. Its Triton kernels are interpreted,
and the two compiled attention functions are replaced by PyTorch here.
"""

import os

os.environ |= {
    "VLLM_TARGET_DEVICE": "cpu",
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",
    # Without these, vLLM opens sockets to other hosts.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
}

import numpy as np
import torch
from vllm import _cpu_ops
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.worker.gpu.structured_outputs import StructuredOutputsWorker


def write_to_pages(key, value, key_pages, value_pages, slot_mapping, *_, **__):
    """Pages are `[page, head, position, size]`. A negative slot is padding."""
    tokens = (slot_mapping >= 0).nonzero()[:, 0]
    page, position = slot_mapping[tokens] // key_pages.shape[2], slot_mapping[tokens] % key_pages.shape[2]
    key_pages[page, :, position], value_pages[page, :, position] = key[tokens], value[tokens]


def paged_attention(query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_):
    for pages, length, first, last in zip(block_table, seq_lens, query_start_loc, query_start_loc[1:], strict=False):
        positions = torch.arange(length)
        page, position = pages[positions // key_cache.shape[2]].long(), positions % key_cache.shape[2]
        parts = (
            x.transpose(0, 1) for x in (query[first:last], key_cache[page, :, position], value_cache[page, :, position])
        )
        is_earlier = positions <= positions[length - (last - first) :, None]
        attended = torch.nn.functional.scaled_dot_product_attention(*parts, is_earlier, scale=scale, enable_gqa=True)
        output[first:last] = attended.transpose(0, 1)


def mask_by_grammar(worker, logits, batch, request_ids, bitmasks):
    """In place of the one kernel that Triton's interpreter cannot run."""
    for request_id, words in zip(request_ids, bitmasks, strict=True):
        allowed = np.unpackbits(words.view(np.uint8), bitorder="little")[: logits.shape[1]]
        logits[batch.req_ids.index(request_id), allowed == 0] = -np.inf


def keeping_async(cls, config, stock=CpuPlatform.check_and_update_config.__func__):
    """The CPU platform turns async scheduling off, whatever is asked. A GPU has it by default."""
    asked = config.scheduler_config.async_scheduling
    stock(cls, config)
    config.scheduler_config.async_scheduling = asked


CpuPlatform.check_and_update_config = classmethod(keeping_async)
StructuredOutputsWorker.apply_grammar_bitmask = mask_by_grammar
# Only the warm-up samples with it.
torch.ops._C.cpu_topk_topp_exact = lambda *_: None
torch.ops._C.init_cpu_memory_env = lambda *_: None
_cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
_cpu_ops.cpu_attn_reshape_and_cache, _cpu_ops.cpu_attention_with_kv_cache = write_to_pages, paged_attention
