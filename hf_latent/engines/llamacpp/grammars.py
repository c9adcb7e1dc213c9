"""Holding an answer to a JSON schema, or to calls of given tools.

llguidance does that with the checkpoint's own tokenizer, which a GGUF file may lack, and it refuses a keyword that it
cannot enforce, which llama.cpp's converter of schemas would pass over.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ...data.tool_calls import CLOSE, OPEN
from . import require

require("llguidance")
import llguidance.hf  # noqa: E402

Schema = Mapping[str, Any]
# A model that is lost may write white space until it is cut off, so it gets at most this many such tokens in a row.
SPACE, MOST_SPACES = r"[ \n\r\t]+", 24
# Else it tokenizes fixed text itself, which fails where a tokenizer puts a space before every text.
NO_FORCING = '%llguidance {"no_forcing": true}'


class Tool(NamedTuple):
    """Unless it `is_strict`, the keywords of its `parameters` that cannot be enforced are only advice."""

    name: str
    parameters: Schema
    is_strict: bool


class Grammars:
    """For one tokenizer. `vocab_size` is the width of the logits."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, vocab_size: int, eos_ids: list[int]) -> None:
        self.words = llguidance.hf.from_tokenizer(tokenizer, max(vocab_size, len(tokenizer)), eos_ids)
        self.is_space = _allowed(llguidance.LLMatcher(self.words, f"start: /{SPACE}/"))
        added = tokenizer.get_added_vocab()
        is_special = {tag: tag in added and self.words.is_special_token(added[tag]) for tag in (OPEN, CLOSE)}
        self.tags = {tag: f"<[{added[tag]}]>" if is_special[tag] else json.dumps(tag) for tag in (OPEN, CLOSE)}

    def compile(self, schema: Schema | None, tools: Sequence[Tool], must_call: bool, calls_once: bool) -> str | None:
        """An answer that fits `schema`, or any text without one; or calls. None where anything goes."""
        if schema is None and not tools:
            return None
        rules, opening = {"TEXT": r"/(.|\n)*/", "SPACE": f"/{SPACE}/", "answer": _json(schema or {})}, self.tags[OPEN]
        for index, tool in enumerate(tools):
            rules[f"arguments_{index}"] = _json({"type": "object", **tool.parameters}, is_lenient=not tool.is_strict)
        starts = (json.dumps(f'\n{{"name": {json.dumps(tool.name)}, "arguments": ') for tool in tools)
        named = " | ".join(f"{start} arguments_{index}" for index, start in enumerate(starts))
        call = f'({named}) "}}\\n" {self.tags[CLOSE]}'
        calls = call + ("" if calls_once else f' ("\\n" {opening} {call})*')
        if schema is not None or must_call:
            ways = ["answer"] * (not must_call) + [f"{opening} {calls}"] * bool(tools)
            rules["start"] = f"SPACE? ({' | '.join(ways)})"
        else:
            # A lazy rule ends the text at its first tag. A special token is no text, and so ends it anyway.
            head = "head" if opening.startswith("<") else "head[lazy]"
            rules |= {"start": f"TEXT | head {calls}", head: f"TEXT {opening}"}
        grammar = "\n".join([NO_FORCING, *(f"{name}: {rule}" for name, rule in rules.items())])
        if error := llguidance.LLMatcher.validate_grammar(grammar, self.words):
            raise ValueError(f"a schema in response_format or tools cannot be enforced: {error.splitlines()[0]}")
        return grammar

    def start(self, grammar: str) -> "Constraint":
        return Constraint(llguidance.LLMatcher(self.words, grammar, log_level=0), self.is_space)

    def bytes_of(self, token: int) -> bytes:
        """They may be only a part of a character."""
        return self.words.decode_bytes([token]).removeprefix(b"\xff" * self.words.is_special_token(token))


class Constraint:
    """One answer's way through a grammar."""

    def __init__(self, matcher: llguidance.LLMatcher, is_space: Tensor) -> None:
        self.matcher, self.is_space, self.spaces = matcher, is_space, 0

    def mask(self, logits: Tensor) -> None:
        """Rule out, in place, the tokens that cannot come next."""
        is_allowed = _allowed(self.matcher)
        if self.spaces >= MOST_SPACES and (others := is_allowed & ~self.is_space).any():
            is_allowed = others
        logits.masked_fill_(~is_allowed[: len(logits)], -torch.inf)

    def accept(self, token: int) -> None:
        self.matcher.consume_token(token)
        self.spaces = self.spaces + 1 if self.is_space[token] else 0


def _allowed(matcher: llguidance.LLMatcher) -> Tensor:
    """`[V]`, the tokens that may come next."""
    bias = torch.frombuffer(bytearray(matcher.compute_logit_bias()), dtype=torch.uint8)
    if matcher.is_error():
        raise ValueError(f"the schema cannot be enforced: {matcher.get_error().splitlines()[0]}")
    return bias > 0


def _json(schema: Schema, is_lenient: bool = False) -> str:
    return "%json " + json.dumps({**schema, "x-guidance": {"lenient": is_lenient}})
