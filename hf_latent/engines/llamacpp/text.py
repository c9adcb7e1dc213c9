"""`ReplyText`: a reply's tokens as its reasoning and its content, the same whether it is streamed or not."""

from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from tokenizers.decoders import DecodeStream
from transformers import PreTrainedTokenizerBase

from ...model.readable.text import read_thoughts


def _without_start_of(text: str, marks: Iterable[str]) -> str:
    """`text` without an ending that could be the start of one of `marks`."""
    sizes = [size for mark in marks for size in range(1, len(mark)) if text.endswith(mark[:size])]
    return text[: len(text) - max(sizes, default=0)]


def _next_text(stream: DecodeStream, tokenizer: PreTrainedTokenizerBase, token: int) -> str:
    try:
        return stream.step(tokenizer.backend_tokenizer, token) or ""
    except Exception:  # The stream's only kind, for bytes that spoil earlier text. The rest then comes at the end.
        return ""


def stream_thoughts(
    tokenizer: PreTrainedTokenizerBase, chunks: Iterable[list[int]], cue: list[int], eos_ids: Collection[int]
) -> Iterator[str]:
    """New text for each of `chunks` as it is written, and then what was held back. Joined, it is the stripped chain."""
    stream, written, held, decoded, sent = DecodeStream(), [], deque[int](), "", 0
    for chunk in chunks:
        written.append(chunk)
        held.extend(chunk)
        # The last tokens may turn out to be the cue.
        while len(held) > len(cue):
            decoded += _next_text(stream, tokenizer, held.popleft())
        new, sent = decoded.strip()[sent:], len(decoded.strip())
        yield new
    yield "".join(read_thoughts(tokenizer, written, cue, eos_ids)).strip()[sent:]


@dataclass
class ReplyText:
    """Call `add` for each token, and then `finish`. `reasoning` and `content` only ever grow.

    Attributes:
        stops: The content ends before the first of these.
        cue: If the model writes a chain, the text that ends it. `opener` is a tag that may begin it.
        cue_is_optional: Whether a reply that ends without the cue is all content, as an ordinary reply is.
        strips: Whether the content loses its leading white space.
        reasoning_tokens: How many of `tokens` came before the content.
    """

    tokenizer: PreTrainedTokenizerBase
    stops: Sequence[str] = ()
    cue: str = ""
    opener: str = ""
    cue_is_optional: bool = False
    strips: bool = True
    tokens: list[int] = field(default_factory=list)
    reasoning: str = ""
    content: str = ""
    reasoning_tokens: int = 0
    has_stopped: bool = False
    decoded: str = ""
    stream: DecodeStream = field(default_factory=DecodeStream)

    def add(self, token: int) -> tuple[str, str]:
        """The new reasoning and the new content. Text that a later token could change is held back."""
        self.tokens.append(token)
        self.decoded += _next_text(self.stream, self.tokenizer, token)
        return self._update(is_final=False, has_ended=False)

    def finish(self, has_ended: bool) -> tuple[str, str]:
        """What was held back. `has_ended` is whether the model ended the reply itself."""
        # The stream never gives up a character that was left unfinished.
        self.decoded = self.tokenizer.decode(self.tokens, clean_up_tokenization_spaces=False)
        return self._update(is_final=True, has_ended=has_ended)

    def _update(self, is_final: bool, has_ended: bool) -> tuple[str, str]:
        content, reasoning = self.decoded, ""
        if self.cue and self.cue_is_optional and has_ended and self.cue not in content:
            self.reasoning_tokens = 0
        elif self.cue:
            reasoning, has_cue, content = content.partition(self.cue)
            if not content.strip():
                self.reasoning_tokens = len(self.tokens)
            if not (has_cue or is_final):
                reasoning = "" if self.cue_is_optional else _without_start_of(reasoning, [self.cue, self.opener])
            reasoning = reasoning.strip().removeprefix(self.opener).lstrip()
        content = content.lstrip() if self.strips else content
        if ends := [index for stop in self.stops if (index := content.find(stop)) >= 0]:
            content, self.has_stopped = content[: min(ends)], True
        elif not is_final:
            content = _without_start_of(content, self.stops)
        new = reasoning[len(self.reasoning) :], content[len(self.content) :]
        self.reasoning, self.content = self.reasoning + new[0], self.content + new[1]
        return new
