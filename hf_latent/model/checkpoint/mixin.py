"""`save_pretrained`, `from_pretrained` and `push_to_hub`, for the small form and the self-contained form."""

import copy
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.integrations.accelerate import load_offloaded_parameter
from transformers.utils import logging

from ..configuration_latent import DEFAULT_CUE, LatentConfig
from ..modules import LatentModules
from .load import HUB_OPTIONS, load_backbone, load_base, pin_revision, pop_keys
from .save import choose_form, write_checkpoint
from .staging import readable_folder
from .upload import CARD, upload
from .weights import copy_weights, find_file, fingerprint, ordered_digest, read_weights, stored_name

logger = logging.get_logger("transformers.hf_latent")

OWN_MODULES: tuple[str, ...] = ("backbone", "exit_gates", "exit_maps", "exit_vocab", "thinker", "halt_head", "codec")
OWN_MODULES += ("pmps", "latent_exits")
ADAPTER_PREFIX = "adapters."
CALIBRATED: tuple[str, ...] = ("early_exit", "exit_threshold", "skip_min_probability", "halt_threshold")
CALIBRATED += ("min_confidence", "latent_exit_threshold")
CALIBRATED_ON: tuple[str, ...] = ("num_latent_steps", "latent_iterations", "reasoning", "cue", "exit_layers")
CALIBRATED_ON += ("exit_vocab_size", "exit_map", "latent_exits", "plain_replies", "chunk_threshold")
# Further training fits these again, unless they are given.
FITTED = {"num_latent_steps", "chunk_threshold"}
# The Auto classes and `pipeline` pass these along, and nothing here needs them.
PASSED_ALONG = ("trust_remote_code", "adapter_kwargs", "code_revision", "name_or_path", "_from_auto", "_from_pipeline")


class CheckpointMixin(LatentModules):
    def stored_weights(
        self, state_dict: dict[str, Tensor] | None = None
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The base model's weights and the added ones, under their stored names. Tied weights appear once."""
        tied = _tied_names(self)
        base, added = {}, {}
        for name, tensor in (self.state_dict() if state_dict is None else state_dict).items():
            if name in tied or not name.startswith(OWN_MODULES):
                continue
            if stored_name(name) in self.base_names:
                base[stored_name(name)] = load_offloaded_parameter(self, name) if tensor.is_meta else tensor
            else:
                added[self._name_in_checkpoint(name)] = tensor
        return base, added

    def note_base(self, is_on_hub: bool) -> None:
        """Record that the backbone's weights are now exactly those of the named base."""
        self.base_is_on_hub = is_on_hub
        if not getattr(self.backbone, "is_quantized", False):
            self.config.update(_identify(self.stored_weights()[0]))

    def base_digest(self) -> str:
        """The digest of the named base's weights, which are read if it is not known yet."""
        if self.config.base_digest is None:
            self.config.update(_identify_stored_base(self.config, self.backbone.dtype))
        return self.config.base_digest

    def load_state_dict(self, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        """Also takes the names of a checkpoint, which is how the stock `Trainer` resumes."""
        live = {self._name_in_checkpoint(name): name for name in self.state_dict()}
        return super().load_state_dict({live.get(name, name): w for name, w in state_dict.items()}, *args, **kwargs)

    def _name_in_checkpoint(self, name: str) -> str:
        if stored_name(name) in self.base_names:
            return stored_name(name)
        return ADAPTER_PREFIX + name.removeprefix("backbone.") if name.startswith("backbone.") else name

    def save_pretrained(
        self,
        save_directory: str | Path,
        include_backbone: bool | None = None,
        *,
        is_main_process: bool = True,
        state_dict: dict[str, Tensor] | None = None,
        max_shard_size: int | str = "50GB",
        safe_serialization: bool = True,
        push_to_hub: bool = False,
        repo_id: str | None = None,
        extra_files: dict[str, str] | None = None,
        **hub: Any,
    ) -> None:
        """Write a checkpoint. Whatever fails, the folder keeps a complete model.

        Args:
            save_directory: The folder.
            include_backbone: By default the form is small when the base is on the Hub and has not changed.
            is_main_process: If false, nothing is written.
            state_dict: The weights of a sharded model, gathered.
            max_shard_size: The largest file of weights.
            safe_serialization: Must be true.
            push_to_hub, repo_id, **hub: Also upload it, as `push_to_hub` does.
            extra_files: Names and texts that are written with the model, or not at all.
        """
        if not safe_serialization or (hub and not push_to_hub):
            raise ValueError(f"save_pretrained does not take {', '.join(hub) or 'safe_serialization=False'}")
        if self.is_sharded and state_dict is None:
            raise ValueError("this model is sharded; call trainer.save_model() on every rank")
        if not is_main_process:
            return
        folder = Path(save_directory)
        base, added = self.stored_weights(state_dict)
        includes_backbone = choose_form(self, lambda: ordered_digest(base) != self.base_digest(), include_backbone)
        if str(folder.resolve()) == self.config.base_model_name_or_path:
            raise ValueError(f"{folder} holds this model's base, which saving would replace; choose another folder")
        weights = base | added if includes_backbone else added
        write_checkpoint(self, folder, weights, includes_backbone, max_shard_size, extra_files or {})
        if push_to_hub:
            upload(folder, repo_id or folder.resolve().name, **hub)

    def push_to_hub(
        self, repo_id: str, include_backbone: bool | None = None, *, max_shard_size: int | str = "50GB", **hub: Any
    ) -> Any:
        """Upload a checkpoint, with its code.

        Args:
            repo_id: The repo, which is made if it is missing.
            include_backbone, max_shard_size: As for `save_pretrained`.
            **hub: `token`, `private`, `revision`, `subfolder`, `commit_message` and `create_pr`.

        Returns:
            The commit's `CommitInfo`.
        """
        if hub.pop("tags", None):
            logger.warning("tags are not applied; add them to the model card, which is then never replaced")
        with tempfile.TemporaryDirectory() as folder:
            self.save_pretrained(folder, include_backbone, max_shard_size=max_shard_size)
            return upload(Path(folder), repo_id, **hub)

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: str | Path, *, config: LatentConfig | None = None, **options: Any
    ) -> Any:
        """Load a checkpoint of either form. A missing, misshapen or surplus weight is an error.

        Args:
            pretrained_model_name_or_path: A folder or a Hub id.
            config: In place of the stored one.
            **options: The Hub's options, overrides of the config, and options for loading the backbone.

        Returns:
            The model in evaluation mode, with its tokenizer.
        """
        source = str(pretrained_model_name_or_path)
        hub = pin_revision(source, pop_keys(options, HUB_OPTIONS))
        if (saved := readable_folder(folder := Path(source, hub.get("subfolder", "")))) != folder:
            logger.warning("a save to %s was interrupted; loading the whole model that it left in %s", folder, saved)
            source, hub = str(saved), hub | {"subfolder": ""}
        pop_keys(options, PASSED_ALONG)
        if "torch_dtype" in options:
            raise TypeError("from_pretrained got torch_dtype, which Transformers has renamed; pass dtype")
        dtype = options.pop("dtype", None) or "auto"
        generation_config, with_report = (
            options.pop("generation_config", None),
            options.pop("output_loading_info", False),
        )
        stored, unset = _read_config(source, hub), FITTED - options.keys()
        if config is not None:
            # The Auto classes have put any overrides in it already.
            unset &= {"chunk_threshold"} if config.chunk_threshold == stored.chunk_threshold else set()
        if config is None:
            config, options = LatentConfig.from_dict(stored.to_dict(), return_unused_kwargs=True, **options)
        config, weights = copy.deepcopy(config), read_weights(source, hub)
        _reconcile(config, stored)
        if config.includes_backbone and options.get("quantization_config") is not None:
            _forget_base_if_changed(config, weights)
        options["dtype"] = stored.text_config.dtype if dtype == "auto" else dtype
        model = cls(config, load_backbone(source, config, weights, hub, options))
        _fill(source, model, stored, weights)
        if not config.includes_backbone:
            _check_base(source, model, stored)
        if cls.__module__.startswith("transformers_modules"):
            # After AutoModel alone, `pipeline` would warn that this is not a causal LM.
            AutoModelForCausalLM.register(type(config), cls, exist_ok=True)
        model.name_or_path = config.name_or_path = source
        if config.num_latent_steps and config.latent_training is not None:
            model.unset_fields = {name: getattr(config, name) for name in unset}
        model.generation_config = generation_config or GenerationConfig.from_pretrained(source, **hub)
        if find_file(source, "tokenizer_config.json", hub):
            model.tokenizer = AutoTokenizer.from_pretrained(source, config=config, trust_remote_code=False, **hub)
        if config.cue is None and config.num_latent_steps and not stored.num_latent_steps:
            config.cue = DEFAULT_CUE
        if config.cue != stored.cue and config.cue_ids == stored.cue_ids:
            config.cue_ids = None
            if model.tokenizer is not None:
                model.set_tokenizer(model.tokenizer)
        if card := find_file(source, CARD, hub):
            model.model_card = Path(card).read_bytes()
        # Any fault would have been an error.
        report: dict[str, Any] = {
            name: [] for name in ("missing_keys", "unexpected_keys", "mismatched_keys", "error_msgs")
        }
        return (model.eval(), report) if with_report else model.eval()


def _read_config(source: str, hub: dict[str, Any]) -> LatentConfig:
    stored, _ = LatentConfig.get_config_dict(source, **hub)
    if (kind := stored.get("model_type")) != LatentConfig.model_type:
        found = f"a {kind} model; wrap it with from_backbone" if kind else "no config.json"
        raise ValueError(f"{source} is not an hf_latent checkpoint: it holds {found}")
    return LatentConfig.from_dict(stored)


def _reconcile(config: LatentConfig, stored: LatentConfig) -> None:
    """Make the rest of `config` agree with its overrides."""
    if config.num_latent_steps and not stored.num_latent_steps:
        config.latent_training = None
    base = config.base_model_name_or_path
    if base and base != stored.base_model_name_or_path and Path(base).is_dir():
        config.base_model_name_or_path = str(Path(base).resolve())
    names = (*CALIBRATED_ON, *CALIBRATED)
    changed = {name: getattr(config, name) for name in names if getattr(config, name) != getattr(stored, name)}
    if changed and config.error_bound is not None:
        logger.warning("overriding %s voids the bound on errors, so no answer is marked unsure", ", ".join(changed))
        config.error_bound = None
    if config.calibration is None or not changed:
        return
    config.calibration = None
    if changed.keys() & set(CALIBRATED_ON):
        logger.warning("overriding %s voids the calibration and its thresholds", ", ".join(changed))
        config.forget_calibration()
        config.update(changed)


def _forget_base_if_changed(config: LatentConfig, weights: dict[str, Tensor]) -> None:
    """A quantized backbone is saved only by its base's name, and can no longer be compared with that base."""
    own = {name: weight for name, weight in weights.items() if name.startswith("backbone.")}
    if ordered_digest(own) != config.base_digest:
        config.base_model_name_or_path = None


def _identify(base: dict[str, Tensor]) -> dict[str, Any]:
    return {"base_fingerprint": fingerprint(base.values()), "base_digest": ordered_digest(base)}


def _identify_stored_base(config: LatentConfig, dtype: Any) -> dict[str, Any]:
    hub = {"revision": config.base_revision, "subfolder": config.base_subfolder}
    vars(unquantized := copy.deepcopy(config.text_config)).pop("quantization_config", None)
    base = load_base(str(config.base_model_name_or_path), hub, {"dtype": dtype, "config": unquantized})
    tied = _tied_names(base)
    return _identify({name: weight for name, weight in base.state_dict().items() if name not in tied})


def _tied_names(model: nn.Module) -> set[str]:
    """Every name of a shared weight but its first."""
    return dict(model.named_parameters(remove_duplicate=False)).keys() - dict(model.named_parameters()).keys()


def _optional_modules(config: LatentConfig) -> set[str]:
    makers = {"codec."} if config.is_readable else {"thinker.", "halt_head."}
    latent = {*makers, "pmps."} if config.num_latent_steps else set()
    latent |= {f"latent_exits.{name}.{layer}." for name in ("gates", "maps") for layer in config.latent_exit_layers}
    return latent | {f"exit_maps.{layer}." for layer in config.exit_layers or ()}


def _fill(source: str, model: CheckpointMixin, stored: LatentConfig, weights: dict[str, Tensor]) -> None:
    """Load the added weights. Only a module that an override of the config has asked for may start afresh."""
    had, has = _optional_modules(stored), _optional_modules(model.config)
    if stored.exit_map != model.config.exit_map:
        # The other kind of map starts afresh, and its gates mean something else.
        had = {name for name in had if not name.startswith("exit_maps")} | {"exit_maps."}
        has |= {"exit_gates."}
    if new := sorted(name.rstrip(".") for name in has - had):
        logger.warning("%s was saved without %s, which the overridden config adds untrained", source, ", ".join(new))
    if "exit_vocab.ranking" in weights:
        model.exit_vocab.ranking = torch.arange(model.config.get_text_config().vocab_size, device=model.device)
    changed = tuple(had ^ has)
    kept = [
        {k: v for k, v in tensors.items() if not k.startswith(changed)}
        for tensors in (weights, model.stored_weights()[1])
    ]
    copy_weights(source, *kept)


def _check_base(source: str, model: CheckpointMixin, stored: LatentConfig) -> None:
    """A base on the Hub is pinned by its revision. A local one is known by its weights."""
    base = str(model.config.base_model_name_or_path)
    model.note_base(is_on_hub=not Path(base).is_dir())
    if model.base_is_on_hub or stored.base_fingerprint is None:
        return
    dtype = stored.text_config.dtype
    is_as_stored = model.backbone.dtype == dtype and not getattr(model.backbone, "is_quantized", False)
    found = vars(model.config) if is_as_stored else _identify_stored_base(model.config, dtype)
    if any(getattr(stored, name) not in (None, found[name]) for name in ("base_fingerprint", "base_digest")):
        raise ValueError(f"the weights in {base} are not those that {source} was trained on")
