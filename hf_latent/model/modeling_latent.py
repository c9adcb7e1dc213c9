"""`LatentForCausalLM`: an unchanged causal LM, with the modules that let it think in latents and exit."""

import copy
import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch
from transformers import GenerationConfig, PreTrainedModel

from .backbone.lora import adapters_disabled, describe, inject, merge, without_unfit_targets
from .batching.mixin import BatchingMixin
from .checkpoint.adapter_base import base_of_adapter, load_tokenizer, merge_adapter
from .checkpoint.load import HUB_OPTIONS, LOAD_OPTIONS, load_base, pin_revision, pop_keys
from .checkpoint.mixin import CheckpointMixin
from .configuration_latent import LatentConfig
from .generation.mixin import LatentGenerationMixin

if TYPE_CHECKING:
    # Inside `try`, the remote-code import check does not demand peft.
    try:  # noqa: SIM105
        from peft import LoraConfig
    except ImportError:
        pass


class LatentForCausalLM(CheckpointMixin, BatchingMixin, LatentGenerationMixin):
    """A causal LM that can think in latents and exit early. Make one with `from_backbone` or `from_pretrained`.

    Args:
        config: A `LatentConfig`.
        backbone: The causal LM. Without one, it is built from the config with random weights.
    """

    @classmethod
    def from_backbone(cls, name_or_model: str | Path | PreTrainedModel, tokenizer: Any = None, **config: Any) -> Self:
        """Wrap a causal LM. One on which latents would be wrong is refused by name.

        Args:
            name_or_model: A Hub id, a folder, or a loaded model. A named PEFT adapter is merged into its base.
            tokenizer: By default that of the named model.
            **config: `LatentConfig`'s fields and, with a name, the Hub's options and those for loading the weights.

        Returns:
            The model, with untrained latents and gates.
        """
        named = isinstance(name_or_model, str | Path)
        hub, options = (pop_keys(config, HUB_OPTIONS), pop_keys(config, LOAD_OPTIONS)) if named else ({}, {})
        if unknown := config.keys() - {field.name for field in dataclasses.fields(LatentConfig)}:
            raise TypeError(f"from_backbone got {', '.join(sorted(unknown))}, which LatentConfig does not have")
        backbone: Any = name_or_model
        name, is_merged = str(name_or_model) if named else backbone.name_or_path, False
        if named:
            source = name, pin_revision(name, hub)
            name, hub = adapted = base_of_adapter(*source) or source
            is_merged, hub = adapted != source, pin_revision(name, hub)
            backbone = load_base(name, hub, {"dtype": torch.float32, **options})
            tokenizer = load_tokenizer(*source) if tokenizer is None else tokenizer
            if is_merged:
                backbone = merge_adapter(backbone, *source, len(tokenizer))
        elif hasattr(backbone, "peft_config"):
            raise ValueError("this backbone already has adapters; merge them first, or give peft_config to the trainer")
        is_local, revision = bool(name) and Path(name).is_dir(), hub.get("revision")
        base = {
            "base_model_name_or_path": str(Path(name).resolve()) if is_local else name or None,
            "base_revision": None if is_local or revision is None else str(getattr(revision, "resolved", revision)),
            "base_subfolder": hub.get("subfolder", ""),
            "latent_training": None,
        }
        # A copy, because building the outer config resets the attention implementation of the inner one.
        model = cls(LatentConfig(text_config=copy.deepcopy(backbone.config), **{**base, **config}), backbone)
        unset = (
            {"num_latent_steps", "cue", "chunk_threshold"} - config.keys() - ({"cue"} if "cue_ids" in config else set())
        )
        model.unset_fields = {name: getattr(model.config, name) for name in unset}
        known = model.base_generation_config = backbone.generation_config
        model.generation_config = GenerationConfig(
            do_sample=False,
            bos_token_id=known.bos_token_id,
            eos_token_id=known.eos_token_id,
            pad_token_id=known.pad_token_id,
        )
        if named and not is_merged:
            model.note_base(is_on_hub=not is_local)
        if tokenizer is not None:
            model.set_tokenizer(tokenizer)
        return model

    def add_model_tags(self, tags: list[str] | str) -> None:
        """TRL's trainers name themselves here when they are built, which is the one chance to refuse them."""
        if self.config.num_latent_steps and not isinstance(tags, str) and "trl" in tags and "sft" not in tags:
            raise ValueError(
                f"TRL's {str(tags[-1]).upper()} trainer cannot train a model with latents: it would score answers "
                "without the latents that produce them. Use LatentTrainer or LatentGRPOTrainer, or give TRL "
                "model.backbone"
            )
        super().add_model_tags(tags)

    def add_adapters(self, peft_config: "LoraConfig") -> None:
        """Put LoRA on the backbone, and freeze its own weights.

        Args:
            peft_config: A `LoraConfig`. Its "all-linear" leaves out routers, and the parts that read images or audio.
        """
        as_given = describe(peft_config)
        settings = describe(peft_config := without_unfit_targets(self.backbone, peft_config))
        if self.config.adapter_config is None:
            inject(self.backbone, peft_config)
            self.config.adapter_config = settings
            self.train(self.training)
        elif self.config.adapter_config not in (settings, as_given):
            raise ValueError(
                f"this model already has adapters ({self.config.adapter_config}); leave peft_config out to train "
                "them further, or call merge_adapters() first"
            )

    @contextmanager
    def disable_adapter(self) -> Iterator[None]:
        """A context in which the model is its base again: no LoRA, and by default no latents, cue or exits.

        Returns:
            The context. As in PEFT, it changes the model for every thread.
        """
        config, adapters = self.config, self.config.adapter_config
        if adapters is None or adapters.get("bias", "none") != "none":
            raise ValueError("this model has no adapters, or they train its biases, so its base cannot be brought back")
        own = {"reasoning": config.reasoning, "early_exit": config.early_exit}
        config.update({"reasoning": "explicit", "early_exit": "off"})
        try:
            with adapters_disabled(self.backbone):
                yield
        finally:
            config.update(own)

    def merge_adapters(self) -> Self:
        """Fold LoRA into the backbone: faster to run, and needs no peft.

        Returns:
            This model.
        """
        if self.config.adapter_config is not None:
            merge(self.backbone)
            self.config.adapter_config = None
        return self

    def add_adapter(self, *args: Any, **kwargs: Any) -> None:
        raise ValueError("add_adapter and load_adapter would also adapt the gates; use add_adapters(peft_config)")

    load_adapter = add_adapter

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> None:
        raise ValueError("latents need no new tokens; to add your own, resize the backbone before from_backbone")
