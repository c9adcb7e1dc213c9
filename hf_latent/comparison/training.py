"""Training the three models from one recipe. A run that was finished is kept, and one that was cut short is resumed."""

import copy
import gc
import hashlib
import json
import re
import signal
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from peft import LoraConfig
from transformers import set_seed

from ..engines.base import KINDS
from ..hub.cards import read_results
from ..model.backbone.lora import describe
from ..training import LatentTrainer, LatentTrainingArguments
from ..training.arguments import WEIGHTS
from ..training.runtime.checkpoint_folders import last_checkpoint
from ..training.setup.model import open_model

# The key in a model's results.json that tells which recipe it was trained from.
RECIPE = "compared_recipe"
LATENT_OPTIONS = {"latent_iterations", "latent_projection", "projection_gain", "pmps_options", "exit_vocab_size"}
LATENT_OPTIONS |= {"chunk_threshold"}
NO_LATENTS = {"num_latent_steps": 0, "latent_exits": False}
# Arguments that change where a run writes, what it reports and how its rows are fetched, but not its weights.
INCIDENTAL = re.compile(
    r"output_dir|overwrite_output_dir|resume_from_checkpoint|report_to|run_name|project|disable_tqdm|local_rank|do_eval"
    r"|enable_jit_checkpoint|example_question|token|device_map|(logging|log|save|hub|trackio|dataloader|per_device_eval)_.*"
    r"|eval_(?!generation_rows).*"
)


@dataclass
class Recipe:
    """What the three runs share. Its fields are `compare`'s arguments."""

    model: str
    args: LatentTrainingArguments
    train_dataset: Any
    eval_dataset: Any
    peft_config: LoraConfig | None
    model_options: dict[str, Any]
    data_description: dict[str, Any]

    def folder(self, kind: str) -> Path:
        return Path(self.args.output_dir, kind)

    def digests(self) -> dict[str, str]:
        """A short hash of each setting, since results.json may be published and a path may be private."""
        options = {name: value for name, value in self.model_options.items() if not INCIDENTAL.fullmatch(name)}
        settings = self.args.to_dict() | {"model_name_or_path": self.model, "model option": options}
        settings |= {"lora": self.peft_config and describe(self.peft_config)}
        settings |= {"training rows": getattr(self.train_dataset, "_fingerprint", None)}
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
        own = self.digests()
        # An argument that only one version of Transformers has is no change.
        return sorted(name for name in own.keys() & stored.keys() if own[name] != stored[name])

    def check_folder(self, kind: str) -> None:
        """Refuse, before anything is trained, to take another run's model for this one's or to replace it."""
        folder = self.folder(kind)
        saved = [path for path in (last_checkpoint(folder), folder) if path and (path / "config.json").exists()]
        if saved and not self.args.overwrite_output_dir and not any(map(self.is_in, saved)):
            changes = self._changes_since(saved[0])
            other = f"with another {', '.join(changes)}" if changes else "that compare did not train"
            raise FileExistsError(
                f"{folder} holds a run {other}; choose another output_dir, replace it with overwrite_output_dir, or "
                f"give it as the {KINDS[kind]} checkpoint"
            )

    def train(self, kind: str, updates: int | None = None) -> Path:
        """Return the folder of the finished model. `updates` are those of a model that this recipe has trained."""
        folder, is_main = self.folder(kind), self.args.process_index == 0
        keeps = not self.args.overwrite_output_dir
        if keeps and self.is_in(folder):
            if is_main:
                print(f"The {KINDS[kind]} model is already in {folder}", flush=True)
            return folder
        args = _arguments(self.args, kind, folder, updates)
        args.resume_from_checkpoint = (keeps and self.is_in(last_checkpoint(folder))) or None
        if is_main:
            print(f"{'Resuming' if args.resume_from_checkpoint else 'Training'} the {KINDS[kind]} model", flush=True)
        options = self.model_options
        if kind != "latent":
            options = {name: value for name, value in options.items() if name not in LATENT_OPTIONS} | NO_LATENTS
        set_seed(args.seed)
        model = open_model(self.model, examples=self.train_dataset, needs_latents=kind == "latent", **options)
        data = {"train_dataset": self.train_dataset, "eval_dataset": self.eval_dataset}
        trainer = LatentTrainer(model, args, peft_config=copy.deepcopy(self.peft_config), **data)
        trainer.data_summary |= self.data_description
        trainer.extra_results[RECIPE] = self.digests()
        trainer.train()
        if trainer.was_preempted:
            raise SystemExit(128 + signal.SIGTERM)
        trainer.save_model()
        trainer.accelerator.free_memory()
        del trainer, model
        gc.collect()
        return folder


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
