"""The input vectors of tokens, read from the GGUF file itself. llama.cpp hands none out, and a copy would be large."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import require

require("gguf")
import gguf  # noqa: E402

TABLE = "token_embd.weight"


def locate_embeddings(path: Path, ids: Tensor, expected: Tensor) -> dict[str, Any]:
    """What `Embeddings` needs, since reading a file's header takes seconds. `expected` are the vectors of `ids`."""
    table = next(tensor for tensor in gguf.GGUFReader(path).tensors if tensor.name == TABLE)
    shape = [len(table.data), table.n_bytes // len(table.data)]
    place: dict[str, Any] = {"offset": table.data_offset, "shape": shape, "type": table.tensor_type.name}
    # Some families scale their embeddings outside the table.
    found = Embeddings(path, **place, scale=1.0)(ids)
    scale = float((found * expected).sum() / found.square().sum())
    return place | {"scale": scale}


class Embeddings:
    def __init__(self, path: Path, offset: int, shape: list[int], type: str, scale: float) -> None:
        self.rows = np.memmap(path, np.uint8, "r", offset, (shape[0], shape[1]))
        self.type, self.scale = gguf.GGMLQuantizationType[type], scale

    def __call__(self, ids: Tensor) -> Tensor:
        """`[n]` to `[n, D]`."""
        return torch.from_numpy(gguf.dequantize(np.asarray(self.rows[ids.numpy()]), self.type)) * self.scale
