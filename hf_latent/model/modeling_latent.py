"""`LatentForCausalLM`: an unchanged causal LM, with the modules that let it think in latents and exit."""

import copy
import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, cast

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel
from transformers.utils import logging

from .backbone.lora import adapters_disabled, describe, inject, merge, without_unfit_targets
from .backbone.probe import checked_runner
from .backbone.runner import BackboneRunner
from .backbone.structure import backbone_class, input_device, supports_exits
from .batching.mixin import BatchingMixin
from .checkpoint.adapter_base import base_of_adapter, load_tokenizer, merge_adapter
from .checkpoint.load import HUB_OPTIONS, LOAD_OPTIONS, load_base, pin_revision, pop_keys
from .checkpoint.mixin import CheckpointMixin
from .configuration_latent import LatentConfig
from .exits.attention import AttentionMap
from .exits.gates import ExitGate, ExitMap
from .exits.head import ExitVocab
from .generation.mixin import LatentGenerationMixin
from .generation.state import Decoding
from .latents.exits import LatentExits
from .latents.modules import HaltHead, LatentProjector, set_state_scalers
from .latents.options import REASONING_OPTIONS
from .pmps import PMPSLatentSupervisor, default_options
from .score import ScoreMixin
from .text.tokenizer import adopt_tokenizer

if TYPE_CHECKING:
    # Inside `try`, the remote-code import check does not demand peft.
    try:  # noqa: SIM105
        from peft import LoraConfig
    except ImportError:
        pass

logger = logging.get_logger("transformers.hf_latent")


class LatentForCausalLM(CheckpointMixin, ScoreMixin, BatchingMixin, LatentGenerationMixin):
    """A causal LM that can think in latents and exit early. Make one with `from_backbone` or `from_pretrained`.

    Args:
        config: A `LatentConfig`.
        backbone: The causal LM. Without one, it is built from the config with random weights.
    """

    config_class = LatentConfig
    supports_gradient_checkpointing = True
    _supports_sdpa = _supports_flash_attn = _supports_flex_attn = True

    def __init__(self, config: LatentConfig, backbone: PreTrainedModel | None = None) -> None:
        config.check()
        backbone = backbone_class(config.text_config)._from_config(config.text_config) if backbone is None else backbone
        runner = checked_runner(backbone)
        if (config.latent_exits or config.exit_map == "attention") and not supports_exits(backbone.config):
            raise ValueError(f"{backbone.config.model_type} has no exits; leave latent_exits and exit_map out")
        super().__init__(config)
        config.text_config = backbone.config
        self.backbone, self._runner = backbone, runner
        self.generation_config = backbone.generation_config
        self.tokenizer: Any = None
        self.model_card: str | None = None
        # The base's own sampling and limits, which `from_backbone` replaces by greedy decoding.
        self.base_generation_config: GenerationConfig | None = None
        self.base_is_on_hub = self.is_sharded = self.checkpoints_layers = False
        # The settings that loading was not given, with their values then. A trainer may fit them to its rows.
        self.unset_fields: dict[str, Any] = {}
        # What went wrong, if anything, when continuous batching was tried in each set-up.
        self.batching_trials: dict[Any, str | None] = {}
        self.base_names = frozenset(self.state_dict())

        with torch.no_grad():
            ids = torch.linspace(0, config.get_text_config().vocab_size - 1, 512, device=self.device)
            embeds = backbone.get_input_embeddings()(ids.long()).float()
        size, thinks = embeds.shape[-1], config.num_latent_steps > 0
        if thinks:
            # Written out, so that a new default cannot change a saved model.
            config.pmps_options = default_options() | (config.pmps_options or {})
        with self.device:
            self.exit_gates = nn.ModuleList(ExitGate(size, config.exit_threshold) for _ in range(runner.depth))
            exit_map = AttentionMap if config.exit_map == "attention" else ExitMap
            self.exit_maps = nn.ModuleDict({str(layer): exit_map(size) for layer in config.exit_layers or ()})
            self.exit_vocab = ExitVocab()
            self.thinker = (
                LatentProjector(size, float(embeds.std()), config.latent_projection, config.projection_gain)
                if thinks
                else None
            )
            self.halt_head = HaltHead(size) if thinks else None
            self.pmps = PMPSLatentSupervisor(size, **(config.pmps_options or {})) if thinks else None
            self.latent_exits = LatentExits(size, config) if config.latent_exits else None
        # The modules that a trainer trains and resumes, and that no published checkpoint has.
        self.extra_losses = nn.ModuleDict()
        if thinks:
            set_state_scalers(self, config.scales_states)
        if config.adapter_config is not None:
            inject(backbone, config.adapter_config)
        if hasattr(backbone, "hf_device_map"):
            self.hf_device_map = backbone.hf_device_map
        self.post_init()
        self.train(backbone.training)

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
        unset = {"num_latent_steps", "cue"} - config.keys() - ({"cue"} if "cue_ids" in config else set())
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

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        cache: Any = None,
        objective: Callable[[Self, dict[str, Any]], Any] | None = None,
        decoding: Decoding | None = None,
        labels: Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        """The backbone's own forward, with no latents and no exits. `score` goes through the latents.

        Args:
            input_ids, attention_mask, cache, labels, **kwargs: The backbone's.
            objective: Runs `objective(self, kwargs)` in place of the backbone, inside DDP's and FSDP's wrappers.
            decoding: Set by `generate`.

        Returns:
            The backbone's output, or the objective's.
        """
        if objective is not None:
            given = {"input_ids": input_ids, "attention_mask": attention_mask, "labels": labels}
            return objective(self, {name: value for name, value in given.items() if value is not None} | kwargs)
        if decoding is not None and input_ids is not None:
            return decoding.step(input_ids, attention_mask, cache)
        if ignored := [name for name in REASONING_OPTIONS if name in kwargs]:
            raise ValueError(
                f"forward runs the backbone alone, and would ignore {', '.join(ignored)}; use score or generate"
            )
        if cache is not None:
            kwargs["cache"] = cache
        if labels is not None:
            kwargs["labels"] = labels
            if self.training and self.thinker is not None:
                logger.warning_once("labels train the backbone on plain text only; LatentTrainer trains the latents")
        return self.backbone(input_ids=input_ids, attention_mask=attention_mask, **kwargs)

    def add_model_tags(self, tags: list[str] | str) -> None:
        """TRL's trainers name themselves here when they are built, which is the one chance to refuse them."""
        if self.thinker is not None and not isinstance(tags, str) and "trl" in tags and "sft" not in tags:
            raise ValueError(
                f"TRL's {str(tags[-1]).upper()} trainer cannot train a model with latents: it would score answers "
                "without the latents that produce them. Use LatentTrainer, or give TRL model.backbone"
            )
        super().add_model_tags(tags)

    @property
    def runner(self) -> BackboneRunner:
        if self._runner.backbone is not self.backbone:
            self._runner = checked_runner(self.backbone)
        return self._runner

    def exit_gate(self, layer: int) -> ExitGate:
        return cast(ExitGate, self.exit_gates[layer])

    def embed(self, ids: Tensor) -> Tensor:
        return self.runner.embed(ids)

    def readout(self, states: Tensor) -> Tensor:
        """The only route to logits: the backbone's own norm, head, scale and cap.

        Args:
            states: `[..., D]`, raw outputs of a decoder layer.

        Returns:
            The logits `[..., V]`.
        """
        return self.runner.readout(states)

    def set_tokenizer(self, tokenizer: Any) -> None:
        """Keep a copy of `tokenizer` that pads and renders prompts as training does. It is saved with the model.

        Args:
            tokenizer: The backbone's tokenizer, which is not changed.
        """
        cue_is_default = self.unset_fields.get("cue", ...) == self.config.cue
        self.tokenizer = adopt_tokenizer(self.config, self.generation_config, tokenizer, cue_is_default)
        if cue_is_default:
            self.unset_fields["cue"] = self.config.cue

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

    def activation_checkpointing_enable(self, *args: Any, **kwargs: Any) -> None:
        # The stock version drops the cache, and the latents would lose the prompt. Training and `score` read this.
        self.checkpoints_layers = True

    def activation_checkpointing_disable(self) -> None:
        self.checkpoints_layers = False

    gradient_checkpointing_enable = activation_checkpointing_enable
    gradient_checkpointing_disable = activation_checkpointing_disable

    def init_weights(self) -> None:
        """Nothing to do: each module initialises itself, and the backbone's weights must stay."""

    def get_input_embeddings(self) -> nn.Module:
        return self.backbone.get_input_embeddings()

    def get_output_embeddings(self) -> nn.Module:
        return self.backbone.get_output_embeddings()

    @property
    def device(self) -> torch.device:
        return input_device(self.backbone)

    @property
    def generation_config(self) -> GenerationConfig:
        """Shared with the backbone, which generates the explicit answers."""
        return self.backbone.generation_config

    @generation_config.setter
    def generation_config(self, value: GenerationConfig) -> None:
        if "backbone" in self._modules:
            self.backbone.generation_config = value
