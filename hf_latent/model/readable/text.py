"""The chunks of a chain as text."""

from collections.abc import Collection
from itertools import pairwise

from tokenizers.decoders import DecodeStream
from transformers import PreTrainedTokenizerBase


def read_thoughts(
    tokenizer: PreTrainedTokenizerBase, chunks: list[list[int]], cue: list[int], eos_ids: Collection[int]
) -> list[str]:
    """A string for each chunk. Joined, they are the chain, without the cue and the line break before it.

    So one that holds only the cue is empty. A character whose bytes lie in two chunks stands in the second.
    """
    if not chunks:
        return []
    tokens = [token for chunk in chunks for token in chunk]
    has_cue = tokens[-len(cue) :] == cue
    kept = tokens[: -len(cue)] if has_cue else [token for token in tokens if token not in eos_ids]
    text = tokenizer.decode(kept, clean_up_tokenization_spaces=False).removesuffix("\n" if has_cue else "")
    stream, ends = DecodeStream(), [0]
    for chunk in chunks[:-1]:
        ends.append(ends[-1] + sum(len(stream.step(tokenizer.backend_tokenizer, token) or "") for token in chunk))
    return [text[start:end] for start, end in pairwise([*ends, len(text)])]
