"""Parsing a verb's options from flags and an optional YAML recipe."""

import argparse
import dataclasses
import difflib
import json
import re
from pathlib import Path
from typing import Any, NoReturn

import yaml
from transformers import HfArgumentParser, TrainingArguments
from transformers.hf_argparser import string_to_bool

TRUTH_WORDS = ("yes", "true", "t", "y", "1", "no", "false", "f", "n", "0")

COMMON_OPTIONS = (
    "output_dir per_device_train_batch_size gradient_accumulation_steps learning_rate num_train_epochs max_steps "
    "bf16 save_steps logging_steps resume_from_checkpoint push_to_hub hub_model_id seed report_to"
)


def _is_switch(action: argparse.Action) -> bool:
    return action.type is string_to_bool


class Sources(argparse.Action):
    """For a flag that names data. Where a repeat would drop the earlier rows, it adds to them or is refused."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, values: Any, flag: str | None = None
    ) -> None:
        if (earlier := getattr(namespace, self.dest)) is not self.default:
            if not isinstance(values, list):
                raise argparse.ArgumentError(self, f"takes one source, but is given {earlier!r} and {values!r}")
            values = [*earlier, *values]
        setattr(namespace, self.dest, values)


class _Formatter(argparse.RawDescriptionHelpFormatter):
    def _format_action_invocation(self, action: argparse.Action) -> str:
        """One spelling per flag, and what it takes. The other spelling, with hyphens, works too."""
        if not action.option_strings:
            return super()._format_action_invocation(action)
        if action.nargs == 0 or _is_switch(action):
            return action.option_strings[0]
        kinds: dict[Any, str] = {int: "N", float: "NUMBER"}
        return f"{action.option_strings[0]} {self._format_args(action, kinds.get(action.type, 'TEXT'))}"

    def _get_help_string(self, action: argparse.Action) -> str:
        has_default = action.default not in (None, "", [], argparse.SUPPRESS) and action.default is not False
        return f"{action.help} (default: %(default)s)" if has_default and action.nargs != 0 else str(action.help)


class Parser(HfArgumentParser):
    def __init__(self, verb: str, description: str | None, *classes: type) -> None:
        usage = f"hf-latent {verb} [options]"
        super().__init__(classes, usage=usage, description=description, formatter_class=_Formatter, allow_abbrev=False)
        self.verb = verb
        self.add_argument(
            "--config", metavar="FILE", help="A YAML recipe whose keys are these options. Flags override it."
        )
        for action in filter(_is_switch, self._actions):
            action.nargs, action.const = "?", True

    def error(self, message: str) -> NoReturn:
        if unknown := re.match(r"unrecognized arguments: (--[\w-]+)", message):
            flags = [action.option_strings[0] for action in self._actions if action.option_strings]
            close = [flag for flag in flags if flag.startswith(unknown[1].replace("-", "_").replace("__", "--", 1))]
            close += difflib.get_close_matches(unknown[1], flags, n=1)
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
        namespace = vars(self.parse_intermixed_args(self._with_bare_switches(argv))) | extras
        groups = []
        for kind in self.dataclass_types:
            names = [item.name for item in dataclasses.fields(kind) if item.init and item.name in namespace]
            groups.append(kind(**{name: namespace.pop(name) for name in names}))
        return argparse.Namespace(**namespace), *groups

    def _with_bare_switches(self, argv: list[str]) -> list[str]:
        """A switch takes the next word as its value only if that says true or false. Anything else is a positional."""
        switches = {flag for action in filter(_is_switch, self._actions) for flag in action.option_strings}
        return [
            f"{word}=true" if word in switches and following.lower() not in TRUTH_WORDS else word
            for word, following in zip(argv, [*argv[1:], ""], strict=False)
        ]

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


def hide_rare_options(parser: Parser, argv: list[str], also_shown: str) -> None:
    parser.add_argument("--help-all", action="help", help="Also list every option of TrainingArguments.")
    if "--help-all" not in argv:
        shown = {*COMMON_OPTIONS.split(), *also_shown.split()}
        rare = {item.name for item in dataclasses.fields(TrainingArguments)} - shown
        for action in parser._actions:
            action.help = argparse.SUPPRESS if action.dest in rare else action.help


def read_resume(args: TrainingArguments) -> None:
    """On the command line, `resume_from_checkpoint` is text that may mean true or false."""
    words = {"true": True, "last": True, "false": None}
    args.resume_from_checkpoint = words.get(str(args.resume_from_checkpoint).lower(), args.resume_from_checkpoint)
