"""What the chunk decoder knows of the text so far: its last tokens, and a guess that copies from earlier in it."""

from collections.abc import Iterable

RECENT = 4
# A guess is what last followed the text's longest ending that has come before, up to this many tokens.
LONGEST_MATCH = 6
# The places in a context of the newest token and of the guess.
NEWEST, GUESS = RECENT - 1, RECENT


class History:
    """A prompt and its chain so far. The guess is how names and numbers get past the decoder's short vocabulary."""

    def __init__(self, prompt: Iterable[int]) -> None:
        self.ending: tuple[int, ...] = ()
        self.followers: dict[tuple[int, ...], int] = {}
        for token in prompt:
            self.add(token)

    def add(self, token: int) -> None:
        for start in range(len(self.ending)):
            self.followers[self.ending[start:]] = token
        self.ending = (*self.ending, token)[-LONGEST_MATCH:]

    def context(self) -> tuple[list[int], int]:
        """The `RECENT` tokens and the guess; and how many tokens matched. With none, the guess is the newest token."""
        recent = [self.ending[max(index, -len(self.ending))] for index in range(-RECENT, 0)]
        for start in range(len(self.ending)):
            if (guess := self.followers.get(self.ending[start:])) is not None:
                return [*recent, guess], len(self.ending) - start
        return [*recent, recent[-1]], 0
