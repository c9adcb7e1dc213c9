"""`LatentGRPOTrainer`: the stock loop, in which each batch of questions first becomes a batch of rewarded replies."""

import copy
import json
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from accelerate.utils import gather_object
from peft import LoraConfig
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.utils.data import Sampler
from transformers import PreTrainedTokenizerBase, set_seed

from ...data.encoding import Encoder
from ...data.holdout import FEWEST_ROWS, question_groups
from ...evaluation.predicting import Prediction, predict, room_after
from ...hub.cards import describe_model, hardware
from ...model import LatentForCausalLM
from ..base_trainer import BaseTrainer, check_trainable
from ..runtime.record import RECORD
from ..runtime.report import run_metrics
from ..setup.model import check_given
from ..step.dropout import dropout_rates
from .config import LatentGRPOConfig
from .policy import Rollout, sample, score, with_weights
from .remeasuring import measure_again
from .rewards import RewardFunc, Row, accuracy_reward, advantages, read_rows, reward

# A cost cannot teach the decoder tokens that it never tries, so it imitates the replies to mastered questions.
GROWTH_PER_COST, MOST_GROWTH = 15, 0.3
REFERENCE = "reference.safetensors"
SETTINGS = ("learning_rate", "num_generations", "temperature", "beta", "scale_rewards", "latent_cost", "seed")


class Repeats(Sampler[int]):
    """Whole updates of shuffled questions. Item `index` is a reply to question `index // times`."""

    def __init__(self, questions: int, args: LatentGRPOConfig) -> None:
        self.questions, self.times, self.seed, self.epoch = questions, args.num_generations, args.seed, 0
        self.used = questions - questions % (args.replies_per_update // self.times)

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return self.used * self.times

    def __iter__(self) -> Iterator[int]:
        order = random.Random(f"{self.seed}/{self.epoch}").sample(range(self.questions), self.used)
        return (question * self.times + reply for question in order for reply in range(self.times))


class LatentGRPOTrainer(BaseTrainer):
    """Teaches a model with readable latents from rewards, with no written steps.

    Args:
        model: A `LatentForCausalLM` with readable latents, or the name of one. It is also the reference policy.
        reward_funcs: One or several, with TRL's signature. By default `is_correct` against each row's answer.
        args: `LatentGRPOConfig`.
        train_dataset, eval_dataset: Questions, with the columns that the rewards read. Without an `eval_dataset`,
            up to `max_held_out_rows` of the training rows stand in for one.
        processing_class, peft_config: As for `LatentTrainer`.
        **kwargs: `Trainer`'s `callbacks` and `optimizers`.
    """

    loss_is_scaled_for_ga = True
    args: LatentGRPOConfig

    def __init__(
        self,
        model: LatentForCausalLM | str | Path,
        reward_funcs: RewardFunc | Sequence[RewardFunc] | None = None,
        args: LatentGRPOConfig | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: PreTrainedTokenizerBase | None = None,
        *,
        peft_config: LoraConfig | None = None,
        **kwargs: Any,
    ) -> None:
        set_seed((args := args or LatentGRPOConfig()).seed)
        model = LatentForCausalLM.from_pretrained(model) if isinstance(model, str | Path) else model
        if not getattr(model.config, "is_readable", False):
            kind = getattr(model.config, "latent_training", None) or "no trained"
            raise ValueError(f"this model has {kind} latents, but GRPO needs those of latent_training='readable'")
        check_trainable(model, args, LatentGRPOConfig)
        check_given(model, processing_class, peft_config)
        funcs = reward_funcs or accuracy_reward
        self.reward_funcs: list[Any] = list(funcs) if isinstance(funcs, list | tuple) else [funcs]
        if not all(callable(func) and not isinstance(func, nn.Module) for func in self.reward_funcs):
            raise ValueError("reward_funcs must be functions; to use a reward model, call it in one")
        if args.reward_weights and len(args.reward_weights) != len(self.reward_funcs):
            raise ValueError(f"reward_weights must have one for each of the {len(self.reward_funcs)} reward_funcs")
        model.tokenizer = model.tokenizer or processing_class
        self._read(model, args, train_dataset, eval_dataset)
        if peft_config is not None:
            model.add_adapters(peft_config)
        _choose_weights(model)
        trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad and args.beta}
        self.reference = {name: weight.detach().to(args.device, copy=True) for name, weight in trained.items()}
        self._start, self._notes = copy.copy(model.config), list[str]()
        items = range(len(self.rows) * args.num_generations)
        super().__init__(model, args, torch.tensor, items, self.held or None, **kwargs)

    def _read(self, model: LatentForCausalLM, args: LatentGRPOConfig, train_dataset: Any, eval_dataset: Any) -> None:
        needs_answers = accuracy_reward in self.reward_funcs
        rows, self.held = (part and read_rows(part, needs_answers) for part in (train_dataset, eval_dataset))
        if self.held is None:
            random.Random(args.seed).shuffle(groups := question_groups(rows or ()))
            count = min(len(groups) // 10, args.max_held_out_rows) * (len(groups) >= FEWEST_ROWS)
            self.held = [rows[group[0]] for group in groups[:count]]
            rows = [rows[index] for group in groups[count:] for index in group]
        if len(rows) < (needed := args.replies_per_update // args.num_generations):
            raise ValueError(f"an update takes {needed} questions, but there are {len(rows)}; lower the batch size")
        self.rows, self.encoder = rows, Encoder(model.tokenizer, model.config)
        if model.config.position_limit is not None:
            room_after(model.config, self.encoder.layout, max(map(len, self.encoder.prompt_ids(rows + self.held))))
        self.data_summary: dict[str, Any] = {"rows": len(rows), "held_out_rows": len(self.held)}

    def _get_train_sampler(self, train_dataset: object = None) -> Repeats:
        return Repeats(len(self.rows), self.args)

    @contextmanager
    def _training(self, checkpoint: str | None) -> Iterator[None]:
        config, self._notes = self.model.config, []
        saved = {} if checkpoint is None else json.loads(Path(checkpoint, RECORD).read_text())
        if changed := [f"{name}={value!r}" for name, value in saved.items() if getattr(self.args, name) != value]:
            raise ValueError(f"{checkpoint} was trained with {' and '.join(changed)}; resume with the same")
        if checkpoint is not None and self.reference:
            self.reference = load_file(Path(checkpoint, REFERENCE), str(self.args.device))
        config.forget_calibration()
        config.reasoning, config.error_bound = "latent", None
        yield
        if not self.was_preempted:
            with self.accelerator.autocast():
                self._notes = list(measure_again(self.model, self._start, self.rows, self.held))
            if self.is_world_process_zero():
                print(*self._notes, sep="\n", flush=True)

    def _write_settings(self, checkpoint: Path) -> None:
        (checkpoint / RECORD).write_text(json.dumps({name: getattr(self.args, name) for name in SETTINGS}))
        if self.reference:
            save_file(self.reference, checkpoint / REFERENCE)

    def get_batch_samples(self, epoch_iterator: Iterator[Tensor], num_batches: int, device: Any) -> tuple[Any, Any]:
        """Each micro-batch's rollouts, and the update's tokens for each rank. A group may span batches and ranks."""
        args, batches, outcomes, rate = self.args, [], [], min(MOST_GROWTH, GROWTH_PER_COST * self.args.latent_cost)
        for items in (batch.tolist() for batch in islice(epoch_iterator, num_batches)):
            rows = [self.rows[item // args.num_generations] for item in items]
            prompts, seed = self.encoder.prompt_ids(rows), hash((args.seed, self.state.global_step, items[0]))
            with self.accelerator.autocast():
                replies = sample(self.model.eval(), prompts, args, seed)
            batches.append(list(zip(items, prompts, replies, strict=True)))
            for item, one, value in zip(items, replies, self._rewards(rows, replies), strict=True):
                outcomes.append((item, value, one.latents, one.cut_off, one.thought_tokens + len(one.token_ids)))
        if not batches:
            return [], None
        table = torch.tensor(outcomes := sorted(gather_object(outcomes)), dtype=torch.float64)
        _, values, latents, cut, tokens = table.view(-1, args.num_generations, 5).unbind(-1)
        is_mastered = (values.amin(1, keepdim=True) == values.max()) & (values > 0)
        pairs = torch.stack([advantages(values, latents, cut.bool(), args), is_mastered * rate], -1)
        weights = {outcome[0]: pair for outcome, pair in zip(outcomes, pairs.flatten(0, 1).tolist(), strict=True)}
        self.update_log.add({"reward": values.mean(), "latents": latents.mean(), "cut_off": cut.mean()})
        inputs = [{"rollouts": [Rollout(ids, one, *weights[item]) for item, ids, one in batch]} for batch in batches]
        return inputs, float(tokens.sum()) / args.world_size

    def _rewards(self, rows: list[Row], replies: list[Prediction]) -> list[float]:
        return reward(self.reward_funcs, self.args, rows, replies, trainer_state=self.state) if rows else []

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Tensor:
        args, rollouts = self.args, inputs["rollouts"]
        # A reply without any weight has no gradient. One is scored anyway, since every rank must take part.
        rollouts = [one for one in rollouts if one.advantage or one.growth or args.beta] or rollouts[:1]
        if args.beta:
            with torch.no_grad(), with_weights(self.model, self.reference), self.accelerator.autocast():
                reference, _ = score(self.model, rollouts, args)
        own, chunk_losses = model(objective=lambda *_: score(self.model, rollouts, args))
        gains, growth = own.new_tensor([[one.advantage, one.growth] for one in rollouts]).T
        terms = {"policy": -(gains[:, None] * own).sum(), "chunk": (growth * chunk_losses).sum()}
        if args.beta:
            terms["kl"] = args.beta * ((reference - own).exp() - (reference - own) - 1).sum()
        self.update_log.add({f"loss/{name}": term.detach() / num_items_in_batch for name, term in terms.items()})
        return sum(terms.values()) / num_items_in_batch

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        super().log(logs | self.update_log.pop_means() if "loss" in logs else logs, start_time)

    def evaluate(self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval") -> Any:
        """The mean `reward` and `latents` of greedy answers."""
        rows = self.held if eval_dataset is None else read_rows(eval_dataset, accuracy_reward in self.reward_funcs)
        if not rows:
            raise ValueError("evaluation needs an eval_dataset")
        args, rows = self.args, rows[self.args.process_index :: self.args.world_size]
        with self.accelerator.autocast():
            found = predict(self.model.eval(), rows, args.eval_batch_size, do_sample=False)
        own = {"reward": self._rewards(rows, found), "latents": [one.latents for one in found]}
        metrics = {f"{metric_key_prefix}_{name}": fmean(gather_object(values)) for name, values in own.items()}
        self.log(metrics)
        self.control = self.callback_handler.on_evaluate(args, self.state, self.control, metrics)
        return metrics

    def describe_run(self) -> dict[str, Any]:
        args, state = self.args, self.state
        run = describe_model(self.model, self.pusher.repo_id, args.hub_token)
        run["settings"] |= {name: getattr(args, name) for name in SETTINGS}
        run["settings"] |= {"updates": state.global_step, "hardware": hardware(args.device)}
        run["metrics"] = run_metrics(state, bool(args.load_best_model_at_end and not self.is_in_train))
        return run | {"data": self.data_summary, "notes": self._notes}


def _choose_weights(model: LatentForCausalLM) -> None:
    """Those that the replies depend on train, in fp32. Dropout would score another policy than was sampled."""
    model.extra_losses = nn.ModuleDict()
    for module in filter(None, (model.exit_gates, model.exit_maps, model.pmps, model.latent_exits)):
        module.requires_grad_(False)
    model.get_submodule("codec").requires_grad_()
    for weight in model.parameters():
        weight.data = weight.data.float() if weight.requires_grad else weight.data
    dropouts = [(module, "p") for module in model.modules() if isinstance(module, nn.Dropout)]
    for module, name in (*dropout_rates(model.backbone), *dropouts):
        setattr(module, name, 0.0)
