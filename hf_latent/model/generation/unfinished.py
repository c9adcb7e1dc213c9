"""`UnfinishedRows`: the answers after readable latents, at the cost of only the rows that still write.

Every row is padded to its batch's longest chain, and a row whose chain was endless often answers endlessly too.
"""

import torch
from torch import Tensor

from ..backbone.decoder import IncrementalDecoder


class UnfinishedRows:
    def __init__(self, decoder: IncrementalDecoder, eos_ids: list[int], count: int) -> None:
        self.decoder, self.eos_ids, self.rows = decoder, set(eos_ids), list(range(count))

    def step(self, input_ids: Tensor) -> Tensor:
        """The logits `[B, 1, V]` after `input_ids` `[B, 1]`. They are 0 after a row's EOS, where the loop pads it."""
        tokens, device = input_ids[:, 0].tolist(), input_ids.device
        going = [place for place, row in enumerate(self.rows) if tokens[row] not in self.eos_ids]
        # With none left, a rank of a sharded model must still take part in the others' passes.
        if 0 < len(going) < len(self.rows):
            self.decoder.keep_rows(torch.tensor(going, device=device))
            self.rows = [self.rows[place] for place in going]
        if len(self.rows) == len(tokens):
            return self.decoder.feed_token(input_ids)
        rows = torch.tensor(self.rows, device=device)
        logits = self.decoder.feed_token(input_ids[rows])
        return logits.new_zeros(len(tokens), *logits.shape[1:]).index_copy(0, rows.to(logits.device), logits)
