"""From the arguments to what a run needs: its objective, its encoded rows and its collator, also on resuming."""

from typing import Any

from transformers import Trainer

from ..data.encoding import Encoder, encode_examples
from ..model import LatentConfig
from ..model.latent_steps import set_state_scalers
from .collapse import CollapseMonitor
from .collator import Collator
from .defaults import read_record
from .objective import Objective
from .preparation import (
    fitting_new_tokens,
    record_latent_training,
)
from .teacher_forcing.objective import TeacherForcedObjective
from .untrained_tokens import drop_trainable_tokens


class ConfiguringTrainer(Trainer):
    def _build_objective(self, config: LatentConfig) -> Objective:
        is_forced = self.args.latent_training == "teacher_forced" and config.num_latent_steps > 0
        return (TeacherForcedObjective if is_forced else Objective)(config, self.args, self._extra_losses)

    def _apply_settings(self, model: Any) -> None:
        """Build the objective from the arguments, and fit the model's trainable weights and dropout to them."""
        self.objective = self._build_objective(model.config)
        if self._examples is not None:
            record_latent_training(model.config, self.objective)
        for (module, name), rate in self._dropout_rates.items():
            setattr(module, name, 0.0 if self.args.disable_dropout else rate)
        self.objective.prepare(model)
        self.collapse = None
        if "pmps" in self.objective.weights:
            self.collapse = CollapseMonitor(model.pmps.prototypes.out_features, self.args.pmps_target)

    def _adopt_choices_of(self, checkpoint: str) -> None:
        """What was left to the trainer stays as it was when the resumed run started."""
        config, stored, before = self.model.config, LatentConfig.from_pretrained(checkpoint), self.args.to_dict()
        self.args.choose(record := read_record(checkpoint))
        for name in ("latent_training", "tokens_per_latent") if config.num_latent_steps else ():
            if record[name] != getattr(self.args, name):
                raise ValueError(
                    f"{checkpoint} has {name}={record[name]!r}, but this run has {getattr(self.args, name)!r}; resume "
                    "with the settings that it was started with"
                )
        if config.num_latent_steps and stored.scales_states != config.scales_states:
            set_state_scalers(self.model, stored.scales_states)
        changed = {
            name for name in self._open_settings if getattr(stored, name) not in (0, None, getattr(config, name))
        }
        if self._added_tokens and "trainable_token_indices" not in (stored.adapter_config or {}):
            drop_trainable_tokens(self.model)
            self._added_tokens = False
        if changed:
            names = changed | ({"cue_ids", "think_open_ids", "think_close_ids"} if "cue" in changed else set())
            config.update({name: getattr(stored, name) for name in names})
            self.encoder = Encoder(self.model.tokenizer, config)
            self.train_dataset = self._encode(self._examples)[0]
        if changed or self.args.to_dict() != before:
            shortcuts = self.objective.shortcuts
            self._apply_settings(self.model)
            self.objective.shortcuts = shortcuts
            self.data_collator = self._collator(self.model) if self._has_own_collator else self.data_collator

    def _check_optimizer(self) -> None:
        if self.optimizer is None:
            return
        known = {weight for group in self.optimizer.param_groups for weight in group["params"]}
        for name, weight in self.model.named_parameters():
            if weight.requires_grad and weight not in known:
                raise ValueError(
                    f"the given optimizer lacks {name}, which would never train; build it after "
                    "model.add_adapters(...), or pass optimizer_cls_and_kwargs"
                )

    def _encode(self, rows: Any) -> tuple[Any, int]:
        max_length = min(self.args.max_length, self.objective.config.position_limit or self.args.max_length)
        with self.args.main_process_first(desc="tokenizing"):
            return encode_examples(rows, self.encoder, max_length, self.args.max_dropped_ratio)

    def _collator(self, model: Any) -> Collator:
        eos = model.generation_config.eos_token_id
        return self.objective.collator(self.encoder, eos[0] if isinstance(eos, list) else eos)

    def _set_max_new_tokens(self, model: Any, encoded: Any) -> None:
        generation = model.generation_config
        if self.args.max_new_tokens is not None:
            generation.max_new_tokens = self.args.max_new_tokens
        elif encoded is not None or generation.max_new_tokens is None:
            generation.max_new_tokens = fitting_new_tokens(encoded, bool(self.objective.taught & {"explicit", "mixed"}))
        generation.do_sample = bool(generation.do_sample)
