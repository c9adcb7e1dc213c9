"""In prose, only words merge.

A base calculates from numbers and symbols that each have their own position. Chains that repeat their patterns teach it
to do so from merged ones too. Prose shows each calculation too seldom, so merging there would only spoil that skill.
"""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from transformers import PreTrainedTokenizerBase

# Chains are prose if this share of their runs of three tokens are in no other chain. Word problems have 18%, and
# thousands of generated chains under 1%.
LEAST_NOVELTY = 0.05
# Fewer different chains do not show which patterns repeat.
FEWEST_CHAINS = 50
# A letter, a part of one, or a sentence's punctuation; and no digit.
WORD = re.compile(r"(?!.*\d).*?([^\W\d]|[\ufffd.,:;!?\n])", re.DOTALL)


def is_prose(chains: Sequence[list[int]]) -> bool:
    different = set(map(tuple, chains))
    counts = Counter(run for chain in different for run in set(zip(chain, chain[1:], chain[2:], strict=False)))
    return (
        len(different) >= FEWEST_CHAINS
        and sum(count == 1 for count in counts.values()) > LEAST_NOVELTY * counts.total()
    )


def joins_of_words(chain: list[int], tokenizer: PreTrainedTokenizerBase) -> list[bool]:
    """For each token, whether it and the next are both of words."""
    are_words = [bool(WORD.match(text)) for text in tokenizer.batch_decode([[token] for token in chain])]
    return [first and second for first, second in pairwise([*are_words, False])]
