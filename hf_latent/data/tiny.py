"""A tiny backbone with random weights and its tokenizer, for the generated tasks. Nothing is downloaded."""

from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from .tasks import generate_rows

TINY = "tiny"
BOS, EOS = "<s>", "</s>"
# Fixed, because another word would renumber the tokens of every saved tiny model.
SYMBOLIC_TASKS = ("chain", "chain3", "graph")


def tiny_tokenizer() -> PreTrainedTokenizerFast:
    """A byte-level BPE that has one token for each word of the symbolic tasks, and can still spell anything."""
    rows = [row for task in SYMBOLIC_TASKS for row in generate_rows(task, size=200)]
    words = {word for row in rows for text in (row["prompt"], *row["steps"]) for word in text.split()}
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=[BOS, EOS], initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([*sorted(words), "\n", "The answer is:", "=>"], trainer)
    tokenizer.post_processor = processors.TemplateProcessing(single=f"{BOS} $A", special_tokens=[(BOS, 0)])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token=BOS, eos_token=EOS)


def tiny_backbone(**config: Any) -> tuple[LlamaForCausalLM, PreTrainedTokenizerFast]:
    """A Llama with 2 layers of width 96."""
    tokenizer = tiny_tokenizer()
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
