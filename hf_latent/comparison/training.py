"""Training the three models from one recipe. A run that was finished is kept, and one that was cut short is resumed."""

import copy
import gc
import hashlib
import json
import re
import signal
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from peft import LoraConfig
from transformers import set_seed
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME

from ..data.reading.storage import digest
from ..data.tiny import TINY
from ..engines.base import KINDS
from ..hub.cards import RESULTS, read_results
from ..hub.checkpoint_folders import checkpoints_in, last_checkpoint
from ..model.backbone.lora import describe
from ..model.checkpoint.load import hub_options
from ..model.checkpoint.weights import find_file
from ..training import LatentTrainer, LatentTrainingArguments
from ..training.arguments import WEIGHTS
from ..training.setup.model import open_model
from ..version import __version__

# The key in a model's results.json that tells which recipe it was trained from.
RECIPE = "compared_recipe"
LATENT_OPTIONS = {"latent_iterations", "latent_projection", "projection_gain", "pmps_options", "exit_vocab_size"}
LATENT_OPTIONS |= {"chunk_threshold"}
NO_LATENTS = {"num_latent_steps": 0, "latent_exits": False}
# Arguments that change where a run writes, what it reports and how its rows are fetched, but not its weights.
INCIDENTAL = re.compile(
    r"output_dir|overwrite_output_dir|resume_from_checkpoint|report_to|run_name|project|disable_tqdm|local_rank|do_eval"
    r"|enable_jit_checkpoint|example_question|token|device_map|(logging|log|save|hub|trackio|per_device_eval)_.*"
    r"|eval_(?!generation_rows|strategy).*|dataloader_(pin_memory|persistent_workers|prefetch_factor)"
)
# With load_best_model_at_end, these decide among which updates the best is chosen.
CHOOSING = ("eval_steps", "eval_delay", "save_steps", "save_strategy", "logging_steps")
MODEL_FILES = (".safetensors", ".bin", ".json", ".jinja", ".model", ".txt")


@dataclass
class Recipe:
    """What the three runs share. Its first fields are `compare`'s arguments."""

    model: str
    args: LatentTrainingArguments
    train_dataset: Any
    eval_dataset: Any
    peft_config: LoraConfig | None
    model_options: dict[str, Any]
    data_description: dict[str, Any]
    # The digests of the training and the held-out rows.
    rows: dict[str, str | None]

    def folder(self, kind: str) -> Path:
        return Path(self.args.output_dir, kind)

    @cached_property
    def digests(self) -> dict[str, str]:
        """A short hash of each setting, since results.json may be published and a path may be private."""
        options = {name: value for name, value in self.model_options.items() if not INCIDENTAL.fullmatch(name)}
        settings = self.args.to_dict() | {"model_name_or_path": self.model, "model option": options}
        settings |= {"lora": self.peft_config and describe(self.peft_config)}
        settings |= self.rows | {"number of processes": self.args.world_size, "version of hf_latent": __version__}
        settings["state of the base model"] = _state_of(self.model, hub_options(self.model_options))
        if self.args.load_best_model_at_end:
            settings["choice of the best update"] = [settings.get(name) for name in CHOOSING]
        return {
            name: hashlib.sha256(json.dumps(value, sort_keys=True, default=repr).encode()).hexdigest()[:8]
            for name, value in settings.items()
            if not INCIDENTAL.fullmatch(name)
        }

    def is_in(self, folder: Path | None) -> bool:
        """Whether `folder` holds weights from this recipe."""
        return folder is not None and self._changes_since(folder) == []

    def _changes_since(self, folder: Path) -> list[str] | None:
        """The settings in which the model in `folder` differs; None if there is no model from `compare`."""
        if not folder.is_dir() or (stored := read_results(folder).get(RECIPE)) is None:
            return None
        own = self.digests
        # An argument that only one version of Transformers has is no change.
        return sorted(name for name in own.keys() & stored.keys() if own[name] != stored[name])

    def check_folder(self, kind: str) -> None:
        """Refuse, before anything is trained, to take another run's model for this one's or to replace it."""
        folder = self.folder(kind)
        saved = [path for path in (last_checkpoint(folder), folder) if path and (path / "config.json").exists()]
        changes = [*map(self._changes_since, saved)]
        is_base = Path(self.model).resolve().is_relative_to(folder.resolve())
        has_files = folder.is_file() or any(map(Path.is_file, folder.glob("*")))
        has_other_runs = None in (*changes, *map(self._changes_since, checkpoints_in(folder)))
        if is_base or has_other_runs or (has_files and not saved):
            what = "the base model" if is_base else "files that compare did not make"
            raise FileExistsError(
                f"{folder} holds {what}; choose another output_dir, or give it as the {KINDS[kind]} checkpoint"
            )
        if saved and [] not in changes and not self.args.overwrite_output_dir:
            raise FileExistsError(
                f"{folder} holds a run with another {', '.join(changes[0] or ())}; choose another output_dir, replace "
                f"it with overwrite_output_dir, or give it as the {KINDS[kind]} checkpoint"
            )

    def is_done(self, kind: str) -> bool:
        return not self.args.overwrite_output_dir and self.is_in(self.folder(kind))

    def train(self, kind: str, updates: int | None, before: Callable[[LatentTrainer], None]) -> None:
        """`updates` are those of a model that this recipe has trained. `before` sees the trainer before it starts."""
        folder = self.folder(kind)
        args = _arguments(self.args, kind, folder, updates)
        args.resume_from_checkpoint = (not args.overwrite_output_dir and self.is_in(last_checkpoint(folder))) or None
        options = self.model_options
        if kind != "latent":
            options = {name: value for name, value in options.items() if name not in LATENT_OPTIONS} | NO_LATENTS
        set_seed(args.seed)
        model = open_model(self.model, examples=self.train_dataset, needs_latents=kind == "latent", **options)
        data = {"train_dataset": self.train_dataset, "eval_dataset": self.eval_dataset}
        trainer = LatentTrainer(model, args, peft_config=copy.deepcopy(self.peft_config), **data)
        trainer.data_summary |= self.data_description
        trainer.extra_results[RECIPE] = self.digests
        before(trainer)
        if args.process_index == 0:
            print(f"{'Resuming' if args.resume_from_checkpoint else 'Training'} the {KINDS[kind]} model", flush=True)
        trainer.train()
        if trainer.was_preempted:
            raise SystemExit(128 + signal.SIGTERM)
        trainer.save_model()
        trainer.accelerator.free_memory()
        del trainer, model
        gc.collect()


def _state_of(model: str, hub: dict[str, Any]) -> list[Any]:
    """A folder's files, or a Hub model's commit; and likewise for the base of an adapter."""
    found = (find_file(model, name, hub) for name in (CONFIG_NAME, ADAPTER_CONFIG_NAME))
    if (model == TINY and not Path(model).exists()) or not (config := next(filter(None, found), None)):
        return []
    folder, base = Path(config).parent, json.loads(Path(config).read_bytes()).get("base_model_name_or_path")
    files = sorted(path for path in folder.iterdir() if path.suffix in MODEL_FILES and path.name != RESULTS)
    is_adapter = Path(config).name == ADAPTER_CONFIG_NAME
    own: list[Any] = [*digest(files)] if Path(model).is_dir() else [folder.name]
    return own + (_state_of(base, {"token": hub.get("token")}) if is_adapter and base else [])


def _arguments(
    shared: LatentTrainingArguments, kind: str, folder: Path, updates: int | None
) -> LatentTrainingArguments:
    """A baseline keeps the optimizer and the batches, and has only the cross-entropy of its own tokens."""
    args = copy.copy(shared)
    args.output_dir, args.max_steps = str(folder), updates or shared.max_steps
    args.run_name = f"{shared.run_name or Path(shared.output_dir).name}-{kind}"
    if kind != "latent":
        args.__dict__.update(dict.fromkeys(WEIGHTS, 0.0), answer_weight=1.0, teacher_weight=float(kind == "chain"))
    return args
