"""Which families work: checks on a tiny model of each, against passes that share no code with the library's.

  python benchmarks/families.py --jobs 2
  python benchmarks/families.py qwen3_5_text gpt_oss

A family passes, or is refused by `from_backbone`. Anything else is a fault, and the exit status is 1.
"""

import argparse
import copy
import functools
import json
import multiprocessing
import sys
import tempfile
import traceback
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
from peft import LoraConfig
from support.tiny_configs import FAMILIES, MULTIMODAL, tiny_config
from torch import Tensor
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedModel, PrinterCallback

from hf_latent import LatentForCausalLM, LatentTrainer, LatentTrainingArguments
from hf_latent.data.tiny import tiny_tokenizer
from hf_latent.model.backbone.structure import supports_exits
from hf_latent.model.batching.startup import batching_fault
from hf_latent.training.methods.unrolled.compiled import can_compile

ROWS = [
    {"prompt": "1 * 2 - 4 + 6 * 3 ?", "steps": ["1 * 2 = 2", "2 - 4 = 5", "5 + 6 = 4"], "completion": "5"},
    {"prompt": "4", "steps": ["4", "4 4"], "completion": "4 4 4"},
    {"prompt": "3 + 5 ?", "steps": ["3 + 5 = 1", "1"], "completion": "1 2"},
]
LATENTS = 2
tokenizer = functools.cache(tiny_tokenizer)
close = functools.partial(torch.testing.assert_close, atol=1e-3, rtol=1e-3)


def answers(model: Any, rows: list[dict[str, Any]], **settings: Any) -> Tensor:
    inputs = model.tokenizer([row["prompt"] for row in rows], padding=True, return_tensors="pt")
    fixed = {"max_new_tokens": 3, "eos_token_id": None, "return_dict_in_generate": True, "output_logits": True}
    return torch.stack(model.generate(**inputs, **fixed, **settings).logits, dim=1)


def plain_pass(model: Any, slots: list[Any]) -> tuple[Tensor, Tensor]:
    """The logits and final states of one unpadded row of ids and vectors, with no cache."""
    backbone, states = model.backbone, []
    ids = torch.tensor([[slot if isinstance(slot, int) else 0 for slot in slots]])
    embeds = backbone.get_input_embeddings()(ids)[0]
    inputs = {
        "inputs_embeds": torch.stack([e if isinstance(s, int) else s for e, s in zip(embeds, slots, strict=True)])[None]
    }
    if hasattr(backbone.base_model, "get_per_layer_inputs"):
        is_token = torch.tensor([isinstance(slot, int) for slot in slots])[:, None, None]
        inputs["per_layer_inputs"] = backbone.base_model.get_per_layer_inputs(ids) * is_token
    headless = next(child for child in backbone.children() if isinstance(child, PreTrainedModel))
    headless = getattr(headless, "decoder", headless)
    with headless.register_forward_hook(lambda _, __, output: states.append(output[0])):
        return backbone(**inputs, use_cache=False).logits[0], states[0][0]


def plain_losses(model: Any, forces: bool) -> dict[str, Tensor]:
    """Of the answer after latents that are encoded from the steps if it `forces`, and of the written chain."""

    def ids(text: str) -> list[int]:
        return model.tokenizer(text, add_special_tokens=False).input_ids

    losses: dict[str, list[Tensor]] = {"answer": [], "teacher": [], "next_latent": [torch.zeros(0)]}
    for row in ROWS:
        prompt, answer = model.tokenizer(row["prompt"]).input_ids, [*ids(" " + row["completion"]), 1]
        thought = [*prompt, model.thinker.start]
        for index, step in enumerate(row["steps"] if forces else range(LATENTS)):
            state = plain_pass(model, thought)[1][-1]
            if not forces:
                thought.append(model.thinker(state))
                continue
            backwards = torch.tensor([ids(step)[::-1]])
            embeds = model.get_input_embeddings()(backwards).detach()
            code = model.extra_losses["step_encoder"](embeds, backwards >= 0, torch.tensor([index]))[0]
            losses["next_latent"].append((model.thinker.predict_codes(state) - code.detach()).square().mean()[None])
            thought.append(model.thinker.latents_from_codes(code))
        chain = ids("\n") + [token for step in row["steps"] for token in ids(step) + ids("\n")]
        for name, before, targets in (
            ("answer", [*thought, model.thinker.end, *model.config.cue_ids], answer),
            ("teacher", prompt, chain + model.config.cue_ids + answer),
        ):
            logits = plain_pass(model, before + targets[:-1])[0][-len(targets) :]
            losses[name].append(torch.nn.functional.cross_entropy(logits, torch.tensor(targets), reduction="none"))
    return {name: torch.cat(parts).mean() for name, parts in losses.items()}


def trainer_of(model: Any, folder: str, **options: Any) -> LatentTrainer:
    peft_config = options.pop("peft_config", None)
    quiet = {"use_cpu": True, "disable_tqdm": True, "save_strategy": "no", "logging_steps": 1}
    args = LatentTrainingArguments(folder, max_steps=2, warmup_steps=0, disable_dropout=True, **quiet | options)
    trainer = LatentTrainer(model, args, train_dataset=ROWS, peft_config=peft_config)
    trainer.remove_callback(PrinterCallback)
    return trainer


def check_loss(model: Any, folder: str, **options: Any) -> LatentTrainer:
    """In the first two updates, which under teacher forcing are one of each kind."""
    trainer = trainer_of(model, folder, pmps_weight=0, step_target_weight=0, gate_weight=0, **options)
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    plain = plain_losses(model.eval(), forces=trainer.args.latent_training == "teacher_forced")
    for trainer.state.global_step in (0, 1):
        loss, logs = trainer.compute_loss(model, trainer.data_collator(list(trainer.train_dataset)), True)
        expected = sum(value for name, value in plain.items() if f"loss/{name}" in logs)
        close(loss, expected, atol=1e-4, rtol=1e-4)
        ours, right = (
            torch.autograd.grad(x, list(weights.values()), retain_graph=True, materialize_grads=True)
            for x in (loss, expected)
        )
        for name, found, one in zip(weights, ours, right, strict=True):
            assert (found - one).norm() <= 1e-3 * one.norm() + 1e-5, f"{name} is off by {(found - one).norm():.2g}"
    return trainer


@torch.no_grad()
def check_rows_that_part(model: Any) -> None:
    """The head is made sure of the first row alone, which then halts at once while the others think on."""
    inputs = model.tokenizer([row["prompt"] for row in ROWS], padding=True, return_tensors="pt")
    sure = model.generate(**inputs, max_new_tokens=1, return_dict_in_generate=True).latent_states[0, 0]

    def verdict(_: Any, args: tuple[Tensor], __: Tensor) -> Tensor:
        return torch.where((args[0] - sure).norm(dim=-1) < 1e-3 * sure.norm(), 9.0, -9.0)

    with model.halt_head.register_forward_hook(verdict):
        for settings in ({"halt_threshold": 0.5}, {"reasoning": "auto"}):
            close(answers(model, ROWS, **settings), torch.cat([answers(model, [row], **settings) for row in ROWS]))


@torch.no_grad()
def check_readable(model: Any) -> None:
    """With every chunk as long as it can be, against `score`'s one pass, and against the backbone on single tokens."""
    model.config.update({"num_latent_steps": 3, "chunk_threshold": 0})
    model.generation_config.eos_token_id = None
    found = answers(model, ROWS)
    close(found, torch.cat([answers(model, [row]) for row in ROWS]))
    inputs = model.tokenizer([row["prompt"] for row in ROWS], padding=True, return_tensors="pt")
    scored = model.score(inputs.input_ids, found.argmax(-1), inputs.attention_mask)
    close(scored.logprobs, found.log_softmax(-1).amax(-1))
    assert scored.thought_ids.shape[2] > 1
    prompt, chain = model.tokenizer(ROWS[0]["prompt"]).input_ids, [5, 6, *model.config.cue_ids]
    scored = model.score(torch.tensor([prompt]), torch.tensor([[7]]), thought_ids=torch.tensor(chain)[None, :, None])
    close(scored.logprobs[0, 0], plain_pass(model, prompt + chain)[0][-1].log_softmax(-1)[7])


def check(family: str) -> dict[str, Any]:
    """The outcome: "passes", "refused" with the reason, or "FAULT" with the check and the error."""
    torch.manual_seed(0)
    stage, auto = "building", AutoModelForImageTextToText if family in MULTIMODAL else AutoModelForCausalLM
    try:
        backbone = auto.from_config(tiny_config(family)).eval()
        try:
            stage, model = "wrapping", LatentForCausalLM.from_backbone(backbone, tokenizer(), num_latent_steps=LATENTS)
        except ValueError as error:
            if f"{family} (" not in str(error):
                raise
            return {"outcome": "refused", "reason": str(error).partition("backbone: ")[2].partition(". Use a")[0]}
        stage = "a batch equals its rows"
        close(answers(model, ROWS), torch.cat([answers(model, [row]) for row in ROWS]))
        stage = "rows that halt or fall back apart equal those rows alone"
        check_rows_that_part(model)
        with tempfile.TemporaryDirectory() as folder:
            stage = "the unrolled loss and gradients equal a plain pass"
            unrolled = check_loss(copy.deepcopy(model), folder, latent_training="unrolled", distill_weight=0)
            stage = "the teacher-forced loss and gradients equal a plain pass"
            # Halting gives each row a latent for each step, and its faint weight adds nothing to the loss.
            model.config.num_latent_steps = max(len(row["steps"]) for row in ROWS)
            check_loss(copy.deepcopy(model), folder, latent_noise=0, commitment_weight=0, halt_weight=1e-12)
            stage, readable = "readable latents train and answer", copy.deepcopy(model)
            assert trainer_of(readable, f"{folder}/readable", latent_training="readable", chunk_threshold=0.5).train()
            check_readable(readable)
            stage, before = "default LoRA trains", answers(model, ROWS)
            trainer = trainer_of(model, folder, peft_config=LoraConfig(r=4, target_modules="all-linear"))
            assert trainer.train() and model.config.latent_training == "teacher_forced"
            # Sparse attention's indexer only picks positions, which has no gradient.
            adapters = {k: w for k, w in model.named_parameters() if "lora_B" in k and ".indexer." not in k}
            still = [name for name, weight in adapters.items() if not weight.any()]
            assert adapters and not still, f"{still[:1]} never moved"
            stage, trained = "saving and loading change nothing", answers(model, ROWS)
            assert not torch.equal(before, trained)
            trainer.save_model()
            close(answers(AutoModel.from_pretrained(folder), ROWS), trained, atol=1e-5, rtol=1e-5)
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        return {"outcome": "FAULT", "reason": f"{stage}: {error!r:.300} at {Path(place.filename).name}:{place.lineno}"}
    taken = {"leave_out_padding": trainer.objective.leaves_out_padding, "cache": unrolled.objective.method.caches}
    taken["fixed_shapes"] = can_compile(unrolled.model)
    batching = batching_fault(model) is None
    return {
        "outcome": "passes",
        "exits": supports_exits(model.config),
        "continuous_batching": batching,
        "fast_paths": [name for name, is_taken in taken.items() if is_taken],
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*", default=FAMILIES)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--output", type=Path, default=Path("outputs/benchmarks/families.json"))
    args, results = parser.parse_args(), {}
    torch.set_num_threads(1)
    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    with multiprocessing.get_context("fork").Pool(args.jobs) as pool:
        for family, result in zip(args.families, pool.imap(check, args.families), strict=True):
            results[family] = result
            print(f"{family:<20}", *result.values(), flush=True)
    args.output.parent.mkdir(parents=True, exist_ok=True)
    args.output.write_text(
        "{\n" + ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in results.items()) + "\n}\n"
    )
    outcomes = [result["outcome"] for result in results.values()]
    print(", ".join(f"{outcomes.count(kind)} {kind}" for kind in ("passes", "refused", "FAULT")))
    return int("FAULT" in outcomes)


if __name__ == "__main__":
    sys.exit(main())
