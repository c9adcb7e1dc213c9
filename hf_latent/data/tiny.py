"""A tiny backbone with random weights and its tokenizer, for the generated tasks. Nothing is downloaded."""

from collections.abc import Iterable, Mapping
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from .summary import sample_rows
from .tasks import generate_rows
from .tasks.arithmetic import OPENING

TINY = "tiny"
BOS, EOS = "<s>", "</s>"
# Fixed, because another word would renumber the tokens of every saved tiny model.
SYMBOLIC_TASKS = ("chain", "chain3", "graph")
ENGLISH_TASKS = ("arithmetic",)


def tasks_for(examples: Any) -> tuple[str, ...]:
    """The tasks whose words the tokenizer should have, for training on a Dataset or stream of `examples`."""
    rows = [] if examples is None else sample_rows(examples, 100)
    return ENGLISH_TASKS if any(OPENING in str(row["prompt"]) for row in rows) else SYMBOLIC_TASKS


def tiny_tokenizer(tasks: tuple[str, ...] = SYMBOLIC_TASKS) -> PreTrainedTokenizerFast:
    return tokenizer_for([row for task in tasks for row in generate_rows(task, size=200)])


def tokenizer_for(rows: Iterable[Mapping[str, Any]]) -> PreTrainedTokenizerFast:
    """A byte-level BPE that has one token for each word of `rows`, and can still spell anything."""
    words = {word for row in rows for text in (row["prompt"], *row["steps"]) for word in text.split()}
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=[BOS, EOS], initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([*sorted(words), "\n", "The answer is:", "=>"], trainer)
    tokenizer.post_processor = processors.TemplateProcessing(single=f"{BOS} $A", special_tokens=[(BOS, 0)])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token=BOS, eos_token=EOS)


def tiny_backbone(
    tasks: tuple[str, ...] = SYMBOLIC_TASKS, **config: Any
) -> tuple[LlamaForCausalLM, PreTrainedTokenizerFast]:
    """A Llama with 2 layers of width 96."""
    tokenizer = tiny_tokenizer(tasks)
    defaults = {
        "vocab_size": len(tokenizer),
        "hidden_size": 96,
        "intermediate_size": 256,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 512,
        "initializer_range": 0.05,
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
    }
    return LlamaForCausalLM(LlamaConfig(**{**defaults, **config})), tokenizer
