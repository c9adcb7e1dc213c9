"""`ReplyLayout`: what stands between a prompt and the first generated token, as plain data.

    prompt | opener | START  LATENT ... LATENT  END | cue | generated tokens

A *slot* is one of those positions: a token id, or one of the three negative ids below, which stand for vectors.
Generation, scoring, batching, training and inspection all get their slots from here.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

# The continuous batching engine uses -1 itself.
START, END, LATENT = -2, -3, -4


@dataclass(frozen=True)
class ReplyLayout:
    """Make one with `LatentConfig.reply_layout`.

    Attributes:
        opener: A thinking model's opening tag. It is fed, and returned as part of the reply.
        num_latents: The most latents; halting may use fewer. With None, there is no START or END either.
        cue: The tokens that are fed before the answer. Empty if the model writes the cue itself.
        cue_is_returned: Whether the cue closes a think block, and so is part of the reply.
        cue_is_fed: False if the cue only ends a written chain, as in a model that also gives ordinary replies.
        is_readable: Whether readable latents follow the opener. They take no slots, as the model chooses how many,
            and the cue is their last tokens.
    """

    opener: tuple[int, ...] = ()
    num_latents: int | None = None
    cue: tuple[int, ...] = ()
    cue_is_returned: bool = False
    cue_is_fed: bool = True
    is_readable: bool = False

    @property
    def has_latents(self) -> bool:
        return self.num_latents is not None

    @property
    def before_latents(self) -> list[int]:
        return [START] if self.has_latents else []

    @property
    def after_latents(self) -> list[int]:
        cue = self.cue if self.cue_is_fed else ()
        return [END, *cue] if self.has_latents else [*cue]

    @property
    def closer(self) -> list[int]:
        """The tokens after the latents that a reply includes."""
        return [*self.cue] if self.cue_is_returned else []

    def hidden_slots(self, num_latents: int | None = None) -> list[int]:
        """The slots after the opener, for a row with `num_latents`; by default the most."""
        count = (self.num_latents or 0) if num_latents is None else num_latents
        return [*self.before_latents, *[LATENT] * count, *self.after_latents]

    def slots(self, num_latents: int | None = None) -> list[int]:
        return [*self.opener, *self.hidden_slots(num_latents)]

    def with_chain(self, chain: Iterable[int]) -> list[int]:
        """The same reply with a written chain in place of START, the latents and END."""
        tokens = list(chain)
        return [*self.opener, *tokens, *(self.cue if tokens or self.cue_is_fed else ())]

    def after_cue(self, written: list[int]) -> list[int] | None:
        """The tokens of the answer in a `written` reply, or None if it has no cue."""
        return (
            None if (start := answer_start(written, list(self.cue), self.cue_is_returned)) is None else written[start:]
        )


def answer_start(reply: Sequence[object], cue: Sequence[object], first_counts: bool) -> int | None:
    """Where the answer begins in a reply with a written chain, as text or as ids; None if it has no cue.

    A chain may mention its cue, so the last one counts. But a think block ends at its first closing tag, after which
    an answer may mention that.
    """
    ends = range(len(cue), len(reply) + 1)
    return next((end for end in (ends if first_counts else reversed(ends)) if reply[end - len(cue) : end] == cue), None)
