"""Which attention kernel a backbone runs, and swapping it where FlashAttention cannot run."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from transformers import PreTrainedModel

from .structure import input_device


def attention_of(backbone: PreTrainedModel) -> str:
    return backbone.config.get_text_config()._attn_implementation


def set_attention(backbone: PreTrainedModel, name: str) -> None:
    backbone.config.get_text_config()._attn_implementation = name


def stock_attention(backbone: PreTrainedModel) -> str:
    """The fastest kernel that needs neither a GPU nor 16 bits. SDPA cannot cap scores."""
    is_capped = getattr(backbone.config.get_text_config(), "attn_logit_softcapping", None)
    return "sdpa" if backbone._supports_sdpa and not is_capped else "eager"


@contextmanager
def using_attention(backbone: PreTrainedModel, name: str | None) -> Iterator[None]:
    """None keeps the present kernel."""
    chosen = attention_of(backbone)
    set_attention(backbone, name or chosen)
    try:
        yield
    finally:
        set_attention(backbone, chosen)


def attention_that_runs_here(backbone: PreTrainedModel) -> AbstractContextManager[None]:
    """Kernels such as FlashAttention need a GPU and 16 bits, which a model may get only later, and from autocast."""
    is_special = attention_of(backbone) not in ("eager", "sdpa")
    cannot_run = is_special and (input_device(backbone).type == "cpu" or backbone.dtype.itemsize > 2)
    return using_attention(backbone, "eager" if cannot_run else None)


def in_place_of_flash(backbone: PreTrainedModel) -> str | None:
    """SDPA, for a backbone with FlashAttention, which syncs with the device at each layer of a left-padded batch."""
    return "sdpa" if "flash" in attention_of(backbone) and stock_attention(backbone) == "sdpa" else None
