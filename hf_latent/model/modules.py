"""`LatentModules`: the backbone and the modules beside it. Generating, scoring and saving each build on this class."""

from collections.abc import Callable
from typing import Any, Self, cast

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel
from transformers.utils import ModelOutput, logging

from .backbone.lora import inject
from .backbone.probe import checked_runner
from .backbone.runner import BackboneRunner
from .backbone.structure import backbone_class, input_device, supports_exits
from .configuration_latent import LatentConfig
from .exits.attention import AttentionMap
from .exits.gates import ExitGate, ExitMap
from .exits.head import ExitHead, ExitVocab
from .latents.exits import LatentExits
from .latents.modules import HaltHead, LatentProjector, set_state_scalers
from .latents.options import REASONING_OPTIONS
from .pmps import PMPSLatentSupervisor, default_options
from .readable.codec import ChunkCodec
from .text.tokenizer import adopt_tokenizer

logger = logging.get_logger("transformers.hf_latent")


class LatentModules(PreTrainedModel):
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
        self.model_card: bytes | None = None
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
            projects = thinks and not config.is_readable
            self.thinker = (
                LatentProjector(size, float(embeds.std()), config.latent_projection, config.projection_gain)
                if projects
                else None
            )
            self.halt_head = HaltHead(size) if projects else None
            self.codec = ChunkCodec(size, config.vocab_size) if config.is_readable else None
            self.pmps = PMPSLatentSupervisor(size, **(config.pmps_options or {})) if thinks else None
            tokens = None if self.codec is None else len(self.codec.vocabulary)
            self.latent_exits = LatentExits(size, config, tokens) if config.latent_exits else None
        # The modules that a trainer trains and resumes, and that no published checkpoint has.
        self.extra_losses = nn.ModuleDict()
        if self.thinker is not None and self.halt_head is not None:
            set_state_scalers(self.thinker, self.halt_head, config.scales_states)
        if config.adapter_config is not None:
            inject(backbone, config.adapter_config)
        if hasattr(backbone, "hf_device_map"):
            self.hf_device_map = backbone.hf_device_map
        self.post_init()
        self.train(backbone.training)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        cache: Any = None,
        objective: Callable[[Self, dict[str, Any]], Any] | None = None,
        decoding: Callable[..., ModelOutput] | None = None,
        labels: Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        """The backbone's own forward, with no latents and no exits. `score` goes through the latents.

        Args:
            input_ids, attention_mask, cache, labels, **kwargs: The backbone's.
            objective: Runs `objective(self, kwargs)` in place of the backbone, inside DDP's and FSDP's wrappers.
            decoding: The step that `generate` runs in its place.

        Returns:
            The backbone's output, or the objective's.
        """
        if objective is not None:
            given = {"input_ids": input_ids, "attention_mask": attention_mask, "labels": labels}
            return objective(self, {name: value for name, value in given.items() if value is not None} | kwargs)
        if decoding is not None and input_ids is not None:
            return decoding(input_ids, attention_mask, cache)
        if ignored := [name for name in REASONING_OPTIONS if name in kwargs]:
            raise ValueError(
                f"forward runs the backbone alone, and would ignore {', '.join(ignored)}; use score or generate"
            )
        if cache is not None:
            kwargs["cache"] = cache
        if labels is not None:
            kwargs["labels"] = labels
            if self.training and self.config.num_latent_steps:
                logger.warning_once("labels train the backbone on plain text only; LatentTrainer trains the latents")
        return self.backbone(input_ids=input_ids, attention_mask=attention_mask, **kwargs)

    @property
    def runner(self) -> BackboneRunner:
        if self._runner.backbone is not self.backbone:
            self._runner = checked_runner(self.backbone)
        return self._runner

    def exit_gate(self, layer: int) -> ExitGate:
        return cast(ExitGate, self.exit_gates[layer])

    def exit_head(self) -> ExitHead:
        return ExitHead(self.runner, self.exit_vocab.ids(self.config.exit_vocab_size))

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

    def activation_checkpointing_enable(self, *args: Any, **kwargs: Any) -> None:
        # The stock version drops the cache, and the latents would lose the prompt. Training and `score` read this.
        self.checkpoints_layers = True

    def activation_checkpointing_disable(self) -> None:
        self.checkpoints_layers = False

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
