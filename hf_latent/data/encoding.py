"""Rows of text to rows of ids, in the one format that training and the stock tokenizer calls share."""

import hashlib
import json
import logging
from collections.abc import Iterator, Mapping, Sequence, Sized
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from . import as_examples, chat_inputs
from .sentences import training_steps

logger = logging.getLogger(__name__)

# The token ids of each step of one row.
Steps = list[list[int]]
STEP_SEPARATOR = "\n"
# A stream's share of long rows is judged only once it has given this many.
STREAM_SAMPLE = 200


class Encoder:
    """Encodes for one tokenizer and `LatentConfig`."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig) -> None:
        self.tokenizer = tokenizer
        self.is_chat = config.prompt_format == "chat"
        self.cue, self.cue_ids = config.cue or "", list(config.cue_ids or [])
        self.think_open_ids = list(config.think_open_ids or [])
        self.think_close_ids = list(config.think_close_ids or [])
        self.layout, self.plain_replies = config.reply_layout(), bool(config.plain_replies)
        self.joins_with_space = config.step_joiner == "space"
        self.separator_ids = [] if self.joins_with_space else self.text_ids([STEP_SEPARATOR])[0]

    def text_ids(self, texts: list[str], special: bool = False) -> list[list[int]]:
        if not texts:
            return []
        options = {"add_special_tokens": special, "return_attention_mask": False, "verbose": False}
        return self.tokenizer(texts, **options)["input_ids"]

    def prompt_text(self, row: Mapping[str, Any]) -> str:
        if isinstance(row["prompt"], str) and not self.is_chat:
            return row["prompt"]
        is_text = isinstance(row["prompt"], str)
        messages, tools = ([{"role": "user", "content": row["prompt"]}], None) if is_text else chat_inputs(row)
        return self.tokenizer.apply_chat_template(messages, tools=tools, add_generation_prompt=True, tokenize=False)

    def prompt_ids(self, rows: Sequence[Mapping[str, Any]]) -> list[list[int]]:
        """Exactly `tokenizer(prompt)`, or `apply_chat_template(messages, add_generation_prompt=True)`."""
        return self._prompts(rows)[1]

    def _prompts(self, rows: Sequence[Mapping[str, Any]]) -> tuple[list[str], list[list[int]]]:
        texts = [self.prompt_text(row) for row in rows]
        # A chat template writes its own special tokens.
        is_bare = [not self.is_chat and isinstance(row["prompt"], str) for row in rows]
        kinds = {
            special: iter(
                self.text_ids([text for text, bare in zip(texts, is_bare, strict=True) if bare == special], special)
            )
            for special in set(is_bare)
        }
        ids = [next(kinds[bare]) for bare in is_bare]
        if not all(ids):
            raise ValueError(f"the prompt {texts[ids.index([])]!r} has no tokens; remove that row")
        return texts, ids

    def step_ids(self, rows: Sequence[list[str]]) -> list[list[list[int]]]:
        """Each step of each row's chain. A space that joins two steps belongs to the second one's first token."""
        if self.layout.is_readable:
            return self._whole_chains(rows)
        chains = [training_steps(chain) for chain in rows]
        texts = [
            f" {step}" if self.joins_with_space and i else step for chain in chains for i, step in enumerate(chain)
        ]
        flat = iter(self.text_ids(texts))
        return [[next(flat) for _ in chain] for chain in chains]

    def _whole_chains(self, rows: Sequence[list[str]]) -> list[list[list[int]]]:
        """Readable latents need no steps, so a chain is one text, with the line break before its cue."""
        joiner = " " if self.joins_with_space else STEP_SEPARATOR
        end = "" if self.joins_with_space or self.cue[:1].isspace() or self.think_close_ids else STEP_SEPARATOR
        flat = iter(self.text_ids([joiner.join(steps) + end for steps in rows if steps]))
        return [[next(flat)] if steps else [] for steps in rows]

    def answer_ids(
        self, prompt_texts: Sequence[str], answers: Sequence[str], chains: Sequence[Sized] | None = None
    ) -> list[list[int]]:
        """A space leads each answer, unless the cue or else its prompt ends in white space, or is the template's.

        An ordinary reply has no cue. It is known by its empty entry in `chains`.
        """
        if self.think_close_ids:
            return self.text_ids(list(answers))
        cues = [self.cue] * len(answers)
        if not self.layout.cue_is_fed and chains is not None:
            cues = [self.cue if len(chain) else "" for chain in chains]
        return self.text_ids(
            [
                answer if (cue or text)[-1:].isspace() or answer[:1].isspace() else f" {answer}"
                for cue, text, answer in zip(cues, prompt_texts, answers, strict=True)
            ]
        )

    def chain_ids(self, steps: list[list[int]]) -> list[list[int]]:
        """Each step with the line breaks that set it apart from the prompt, the next step and the cue."""
        if self.layout.is_readable:
            return steps
        pieces = [step + self.separator_ids for step in steps]
        if pieces and (self.cue[:1].isspace() or self.think_close_ids):
            pieces[-1] = steps[-1]
        if pieces and not self.is_chat:
            pieces[0] = self.separator_ids + pieces[0]
        return pieces

    def written_ids(self, steps: list[list[int]]) -> list[int]:
        """All that stands between the prompt and the answer when the chain is written out."""
        return self.layout.with_chain(token for piece in self.chain_ids(steps) for token in piece)

    def __call__(self, columns: Mapping[str, list[Any]]) -> dict[str, list[Any]]:
        """Encode a batch of columns."""
        names = [name for name in ("prompt", "tools") if name in columns]
        rows = [
            dict(zip(names, values, strict=True)) for values in zip(*(columns[name] for name in names), strict=True)
        ]
        texts, prompts = self._prompts(rows)
        if self.think_close_ids and any(text.rstrip().endswith(self.cue.strip()) for text in texts):
            raise ValueError(
                "the chat template closes the think block in the prompt, even with enable_thinking=True, so "
                "generation would use no latents; use a template that leaves thinking on"
            )
        steps = self.step_ids(columns["steps"])
        answers = self.answer_ids(texts, columns["completion"], steps)
        latent_length, written = len(self.layout.slots()), list(map(self.written_ids, steps))
        lengths = [
            len(prompt) + max(latent_length, len(chain)) + len(answer) + 1
            for prompt, chain, answer in zip(prompts, written, answers, strict=True)
        ]
        offsets = [self._leading_whitespace(answer) for answer in answers]
        return {
            "prompt_ids": prompts,
            "step_ids": steps,
            "written_ids": written,
            "answer_ids": answers,
            "answer_offset": offsets,
            "length": lengths,
        }

    def _leading_whitespace(self, answer: list[int]) -> int:
        """How many tokens come before the first that says anything. Some tokenizers split the space from a digit."""
        texts = (self.tokenizer.decode([token]).strip() for token in answer)
        # Every lettered choice opens with the same bracket.
        return next((i for i, text in enumerate(texts) if text not in ("", "(")), 0)

    def fingerprint(self) -> str:
        from datasets.fingerprint import Hasher

        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        # Padding and truncation are left behind by whichever call came last.
        rules = (
            json.loads(backend.to_str()) | {"padding": None, "truncation": None}
            if backend
            else Hasher.hash(self.tokenizer)
        )
        settings = {name: value for name, value in vars(self).items() if name != "tokenizer"}
        described = [rules, self.tokenizer.chat_template, self.tokenizer.special_tokens_map, settings]
        code = b"".join(Path(__file__).with_name(name).read_bytes() for name in ("encoding.py", "sentences.py"))
        return hashlib.sha256(json.dumps(described, sort_keys=True, default=vars).encode() + code).hexdigest()


def tokenize(dataset: Any, encoder: Encoder) -> Any:
    """Add the columns of ids to a `Dataset` of examples. A dataset on disk caches the result."""
    from datasets import Features, List, Value

    ids, number = List(Value("int32")), Value("int32")
    added = {"prompt_ids": ids, "step_ids": List(ids), "written_ids": ids, "answer_ids": ids}
    added |= {"answer_offset": number, "length": number}
    kept = {name: kind for name, kind in dataset.features.items() if name in ("prompt", "tools", "completion")}
    return dataset.map(
        encoder,
        batched=True,
        remove_columns=[name for name in dataset.column_names if name not in kept],
        features=Features(kept | added),
        new_fingerprint=hashlib.sha256((dataset._fingerprint + encoder.fingerprint()).encode()).hexdigest()[:32],
        desc="Tokenizing",
    )


def check_lengths(lengths: Sequence[int] | np.ndarray, max_length: int, max_dropped_ratio: float) -> int:
    """Count and report the rows over `max_length`, and refuse to lose too many."""
    ordered = np.sort(lengths)
    dropped, allowed = int((ordered > max_length).sum()), min(int(max_dropped_ratio * len(ordered)), len(ordered) - 1)
    message = f"{dropped:,} of {len(ordered):,} rows ({dropped / len(ordered):.1%}) are over max_length={max_length}"
    if dropped > allowed:
        raise ValueError(
            f"{message}. Set max_length to {ordered[-1 - allowed]} or more ({ordered[-1]} keeps every row), within "
            "the model's position limit, or allow the loss with max_dropped_ratio"
        )
    if dropped:
        logger.warning("%s, and were dropped; the longest has %d tokens", message, ordered[-1])
    return dropped


def encode_examples(rows: Any, encoder: Encoder, max_length: int, max_dropped_ratio: float) -> tuple[Any, int]:
    """Any rows to a dataset of ids that fit `max_length`, and how many were dropped."""
    dataset = as_examples(rows)
    if not hasattr(dataset, "__len__"):
        return EncodedStream(dataset, encoder, max_length, max_dropped_ratio), 0
    if not len(dataset):
        raise ValueError("the dataset has no rows")
    dataset = tokenize(dataset, encoder)
    lengths = dataset.with_format("numpy")["length"][:]
    dropped = check_lengths(lengths, max_length, max_dropped_ratio)
    return (dataset.select(np.flatnonzero(lengths <= max_length)) if dropped else dataset), dropped


class EncodedStream(torch.utils.data.IterableDataset):
    """Encodes a stream as it is read. Long rows are reported each time the count of rows doubles, and at the end."""

    def __init__(self, rows: Any, encoder: Encoder, max_length: int, max_dropped_ratio: float) -> None:
        self.rows, self.encoder, self.max_length, self.max_dropped_ratio = rows, encoder, max_length, max_dropped_ratio

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.rows, "set_epoch"):
            self.rows.set_epoch(epoch)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        lengths, next_check = [], STREAM_SAMPLE
        for row in self.rows:
            encoded = {name: values[0] for name, values in self.encoder({k: [v] for k, v in row.items()}).items()}
            lengths.append(encoded["length"])
            if len(lengths) == next_check:
                check_lengths(lengths, self.max_length, self.max_dropped_ratio)
                next_check *= 2
            if encoded["length"] <= self.max_length:
                yield {**row, **encoded}
            elif len(lengths) < STREAM_SAMPLE:
                logger.warning("dropped row %d: %d tokens, over max_length", len(lengths), encoded["length"])
        if lengths:
            check_lengths(lengths, self.max_length, self.max_dropped_ratio)
