"""The chunks of a chain as text."""

import operator
from collections.abc import Collection
from functools import partial
from itertools import accumulate, pairwise, takewhile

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
    decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
    text = decode(kept).removesuffix("\n" if has_cue else "")
    # The tokens up to `start` are the text up to `at`. Those from `context` on decide how the next ones are spelt.
    context, start, at, ends = 0, 0, 0, [0]
    for end in accumulate(map(len, chunks[:-1])):
        new = decode(kept[context:end])[len(decode(kept[context:start])) :]
        ends.append(max(ends[-1], at + sum(takewhile(bool, map(operator.eq, new, text[at : at + len(new)])))))
        if new and ends[-1] == at + len(new):
            context, start, at = start, end, ends[-1]
    return [text[first:last] for first, last in pairwise([*ends, len(text)])]
