"""`ReplyText`: a reply's tokens as its reasoning and its content, the same whether it is streamed or not."""

from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from tokenizers.decoders import DecodeStream
from transformers import PreTrainedTokenizerBase

from ...data.tool_calls import OPEN
from ...model.latents.layout import answer_start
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
        first_cue_counts: As for `answer_start`. If not, the content is known only at the end.
        strips: Whether the content loses its leading white space.
        has_tools: Whether the content ends where tool calls begin. `calls` is then their text.
        starts: Where each of `tokens` begins in the text.
        reasoning_tokens: How many of them came before the content.
    """

    tokenizer: PreTrainedTokenizerBase
    stops: Sequence[str] = ()
    cue: str = ""
    opener: str = ""
    cue_is_optional: bool = False
    first_cue_counts: bool = False
    strips: bool = True
    has_tools: bool = False
    tokens: list[int] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)
    reasoning: str = ""
    calls: str = ""
    content_end: int = 0
    taken: int = 0
    content: str = ""
    reasoning_tokens: int = 0
    has_stopped: bool = False
    decoded: str = ""
    stream: DecodeStream = field(default_factory=DecodeStream)

    def add(self, token: int) -> tuple[str, str]:
        """The new reasoning and the new content. Text that a later token could change is held back."""
        self.tokens.append(token)
        self.starts.append(len(self.decoded))
        self.decoded += _next_text(self.stream, self.tokenizer, token)
        return self._update(is_final=False, has_ended=False)

    def finish(self, has_ended: bool) -> tuple[str, str]:
        """What was held back. `has_ended` is whether the model ended the reply itself."""
        # The stream never gives up a character that was left unfinished.
        self.decoded = self.tokenizer.decode(self.tokens, clean_up_tokenization_spaces=False)
        return self._update(is_final=True, has_ended=has_ended)

    def take_new_tokens(self) -> range:
        """The places in `tokens` of those that have entered the content since the last call."""
        end = bisect_left(self.starts, self.content_end) if self.content else 0
        new, self.taken = range(max(self.taken, self.reasoning_tokens), end), end
        return new

    def _update(self, is_final: bool, has_ended: bool) -> tuple[str, str]:
        content, reasoning = self._split(is_final, has_ended)
        content = content.lstrip() if self.strips else content
        start = len(self.decoded) - len(content)
        if self.cue and len(content) < len(self.decoded.lstrip()):
            self.reasoning_tokens = bisect_right([*self.starts[1:], len(self.decoded)], start)
        else:
            self.reasoning_tokens = 0
        if self.has_tools:
            self.calls = "".join(content.partition(OPEN)[1:])
            content = content.partition(OPEN)[0]
            content = (content if is_final else _without_start_of(content, [OPEN])).rstrip()
        if ends := [index for stop in self.stops if (index := content.find(stop)) >= 0]:
            content, self.has_stopped, self.calls = content[: min(ends)], True, ""
        elif not is_final:
            content = _without_start_of(content, self.stops)
        new = reasoning[len(self.reasoning) :], content[len(self.content) :]
        self.reasoning, self.content = self.reasoning + new[0], self.content + new[1]
        self.content_end = start + len(self.content)
        return new

    def _split(self, is_final: bool, has_ended: bool) -> tuple[str, str]:
        """The answer and the reasoning, as far as no later token can change them."""
        text = self.decoded
        if not self.cue or (self.cue_is_optional and has_ended and self.cue not in text):
            return text, ""
        if self.cue in text and (start := answer_start(text, self.cue, self.first_cue_counts)):
            answer, reasoning = text[start:] * (is_final or self.first_cue_counts), text[: start - len(self.cue)]
        elif is_final:
            answer, reasoning = "", text
        else:
            answer, reasoning = "", "" if self.cue_is_optional else _without_start_of(text, [self.cue, self.opener])
        return answer, reasoning.strip().removeprefix(self.opener).lstrip()
