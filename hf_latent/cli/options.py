"""Parsing a verb's options from flags and an optional YAML recipe, and the options that several verbs share."""

import argparse
import dataclasses
import difflib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import torch
import yaml
from transformers import HfArgumentParser

from ..model import LatentForCausalLM
from ..model.adapters import merge_obstacle
from ..training.arguments import option

DTYPES = ["float32", "bfloat16", "float16"]


class _Formatter(argparse.RawDescriptionHelpFormatter, argparse.ArgumentDefaultsHelpFormatter):
    def _format_action_invocation(self, action: argparse.Action) -> str:
        """One spelling per flag. The other, with hyphens, works too."""
        return action.option_strings[0] if action.option_strings else super()._format_action_invocation(action)


class Parser(HfArgumentParser):
    def __init__(self, verb: str, description: str | None, *classes: type) -> None:
        usage = f"hf-latent {verb} [options]"
        super().__init__(classes, usage=usage, description=description, formatter_class=_Formatter, allow_abbrev=False)
        self.verb = verb
        self.add_argument("--config", help="A YAML recipe whose keys are these options. Flags override it.")

    def error(self, message: str) -> NoReturn:
        if unknown := re.match(r"unrecognized arguments: (--[\w-]+)", message):
            close = difflib.get_close_matches(unknown[1], self._option_string_actions, n=1)
            message += f" (did you mean {close[0]}?)" if close else ""
        raise ValueError(f"{message}; see hf-latent {self.verb} --help")

    def parse(self, argv: list[str], structured: tuple[str, ...] = ()) -> tuple[Any, ...]:
        """The namespace of the arguments that were added by hand, then each dataclass.

        The recipe's `structured` keys have no flag, and arrive in the namespace as they are.
        """
        finder = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
        finder.add_argument("--config", nargs="?")
        path = finder.parse_known_args(argv)[0].config
        recipe = read_recipe(path) if path else {}
        extras = {key: recipe.pop(key, None) for key in structured}
        # Parsed as flags, so that `1e-4` is a number and a misspelt key is an error; kept as defaults, so flags win.
        self.set_defaults(**self._recipe_values(str(path), recipe))
        namespace = vars(self.parse_intermixed_args(argv)) | extras
        groups = []
        for kind in self.dataclass_types:
            names = [item.name for item in dataclasses.fields(kind) if item.init and item.name in namespace]
            groups.append(kind(**{name: namespace.pop(name) for name in names}))
        return argparse.Namespace(**namespace), *groups

    def _recipe_values(self, path: str, recipe: dict[str, Any]) -> dict[str, Any]:
        flags = [action for action in reversed(self._actions) if action.option_strings]
        actions = {action.dest: action for action in flags if action.dest not in ("config", "help", "help_all")}
        values: dict[str, Any] = {}
        for key, value in recipe.items():
            if key not in actions:
                close = difflib.get_close_matches(str(key), actions, n=1)
                raise ValueError(
                    f"{path} has the unknown key {key!r}" + (f"; did you mean {close[0]!r}?" if close else "")
                )
            action = actions[key]
            if value is None or value == []:
                values[key] = value
                continue
            if value is False and action.choices:
                # YAML reads a bare `no` or `off` as false.
                value = next((word for word in ("no", "off") if word in action.choices), value)
            words = [
                json.dumps(item) if isinstance(item, dict) else str(item)
                for item in (value if isinstance(value, list) else [value])
            ]
            if len(words) > 1 and action.nargs not in ("+", "*"):
                raise ValueError(f"{path}: {key} takes one value, not a list")
            try:
                values[key] = self._get_values(action, words)
            except argparse.ArgumentError as error:
                raise ValueError(f"{path}: {key}: {error.message}") from error
        return values


def read_recipe(path: str) -> dict[str, Any]:
    try:
        recipe = yaml.safe_load(Path(path).read_bytes())
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(recipe, dict):
        raise ValueError(f"{path} must hold `key: value` lines")
    return recipe


def given(options: Any, *names: str) -> dict[str, Any]:
    """Those of `names`, or of all its fields, that were set."""
    return {name: value for name in names or vars(options) if (value := getattr(options, name)) is not None}


def check_exists(checkpoint: str) -> None:
    """A missing folder would otherwise be asked of the Hub, and reported as a network error."""
    could_be_on_hub = checkpoint.count("/") == 1 and not checkpoint.startswith((".", "/"))
    if not could_be_on_hub and not Path(checkpoint).is_dir():
        raise FileNotFoundError(f"there is no folder {checkpoint}; a Hub id would look like owner/name")


def held_out(load: Any, source: str, split: str | None, preferred: str, **options: Any) -> Any:
    """Without a split: the `preferred` one, else the only one of a file. Never `train` from among several."""
    path = Path(source).expanduser()
    is_single = path.is_file() or (path / "state.json").exists()
    return load(source, split or (None if is_single else preferred), **options)


@dataclass
class ReadOptions:
    dataset_config: str | None = option(None, "The config of a Hub dataset, such as main for openai/gsm8k.")
    prompt_column: str | None = option(None, "The question's column, where it is not recognised.")
    steps_column: str | None = option(None, "The reasoning's column.")
    completion_column: str | None = option(None, "The answer's column.")
    steps: str = option(
        "prose", "Keep the steps' prose, or only their <<...>> equations.", choices=["prose", "equations"]
    )
    step_separator: str | None = option(None, "Split a trace on this text, not on blank lines or lines.")

    def for_loading(self) -> dict[str, Any]:
        return {name.removeprefix("dataset_"): value for name, value in given(self).items() if value}


@dataclass
class LoadOptions:
    device: str | None = option(None, "cpu, cuda, mps, or auto to spread the model out. By default the best one.")
    dtype: str | None = option(None, "By default the checkpoint's own.", choices=DTYPES)
    revision: str | None = option(None, "A branch, tag or commit of a Hub checkpoint.")
    subfolder: str | None = option(None, "The checkpoint's folder within the repo.")

    def load(self, checkpoint: str) -> Any:
        check_exists(checkpoint)
        device = self.device or torch.accelerator.current_accelerator(check_available=True) or "cpu"
        return LatentForCausalLM.from_pretrained(
            checkpoint, device_map=str(device), **given(self, "dtype", "revision", "subfolder")
        )

    def load_fast(self, checkpoint: str) -> Any:
        """With the adapters merged, where that rounds nothing away."""
        model = self.load(checkpoint)
        is_exact = model.backbone.dtype == torch.float32 and not merge_obstacle(model.backbone)
        return model.merge_adapters() if is_exact else model


@dataclass
class GenerateOptions:
    max_new_tokens: int | None = option(None, "The most tokens to write. By default the checkpoint's own limit.")
    num_latent_steps: int | None = option(None, "How many latents to use. By default as many as were trained.")
    early_exit: str | None = option(None, "By default as calibrated, or off.", choices=["off", "skip", "verified"])
    exit_threshold: float | None = option(None, "A token exits when a gate's confidence is above this.")
    skip_min_probability: float | None = option(None, "A token skips only if its exit's top choice is this likely.")
    halt_threshold: float | None = option(
        None, "Thinking stops when the halting head is surer than this; 1 never stops."
    )
