"""The one teacher-forced pass: its values, its gradients and its cost."""

import sys
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.overrides import TorchFunctionMode
from transformers import TrainerCallback

import hf_latent
from hf_latent.data.tasks import generate_rows
from hf_latent.model.backbone.structure import decoder_layers
from hf_latent.model.pmps import PLACES, _fixed_axes
from hf_latent.training.methods.teacher_forcing.batches import choose_tokens_per_latent, chunk_chain
from hf_latent.training.methods.teacher_forcing.passes import gaussian_noise

from ..data.test_chat_formats import ROW, TEMPLATES, USER, chat_model
from ..helpers import (
    FAMILIES,
    UNUSUAL,
    assert_close,
    latent_model,
    lora,
    loss_and_gradients,
    scramble,
    trainer_for,
    uneven_rows,
    with_random_lora,
)

CHUNK, LATENTS = 4, 6


def scrambled(family="llama"):
    model = with_random_lora(latent_model(family, num_latent_steps=LATENTS))
    scramble(model.halt_head, model.thinker.projection[-1], std=0.2)
    return model


def row_by_row(trainer):
    """Each term from whole, unpadded passes of the stock backbone, with full logits."""
    model, thinker, eos = trainer.model, trainer.model.thinker, trainer.model.tokenizer.eos_token_id
    encoder, embed = model.extra_losses["step_encoder"], model.get_input_embeddings()
    values = {name: [] for name in ("answer", "next_latent", "commitment", "step_target", "halt")}
    makers, chains, owners = [], [], []
    for row in trainer.train_dataset:
        pieces = [step[at : at + CHUNK] for step in row["step_ids"] for at in range(0, len(step), CHUNK)]
        chunks = chunk_chain(row["step_ids"], CHUNK, LATENTS) if len(pieces) > LATENTS else pieces or [[eos]]
        backwards = [torch.tensor(chunk[::-1]) for chunk in chunks]
        codes = torch.cat(
            [encoder(embed(ids)[None].detach(), ids[None] >= 0, torch.tensor([i])) for i, ids in enumerate(backwards)]
        )
        norm = thinker.projection[-1]
        prompt, tail = torch.tensor(row["prompt_ids"]), torch.tensor(model.config.cue_ids + row["answer_ids"])
        parts = [embed(prompt), thinker.start[None], codes * norm.weight + norm.bias, thinker.end[None], embed(tail)]
        output = model.backbone(inputs_embeds=torch.cat(parts)[None], use_cache=False, output_hidden_states=True)
        logits, states = output.logits[0, len(prompt) :], output.hidden_states[-1][0, len(prompt) :]
        answer, count = torch.tensor([*row["answer_ids"], eos]), len(chunks)
        values["answer"] += F.cross_entropy(logits[-len(answer) :], answer, reduction="none")
        scaled = (states[:count] - thinker.scaler.mean) / thinker.scaler.std
        predicted = F.layer_norm(thinker.projection[:-1](scaled), codes.shape[1:])
        values["next_latent"] += [F.mse_loss(a, b.detach()) for a, b in zip(predicted, codes, strict=True)]
        values["commitment"] += [F.mse_loss(b, a.detach()) for a, b in zip(predicted, codes, strict=True)]
        ready = torch.zeros(count)
        ready[-1] = len(pieces) <= LATENTS or trainer.args.halt_target == "steps"
        confidence = model.halt_head(states[1 : count + 1]).sigmoid()
        values["halt"] += F.binary_cross_entropy(confidence, ready, reduction="none")
        if pieces:
            for ids, line in zip(backwards, logits, strict=False):
                weights = trainer.args.step_decay ** torch.arange(len(ids)).clamp(max=8)
                values["step_target"].append(-(line.log_softmax(-1)[ids] * weights).sum() / weights.sum())
            makers.append(states[:count])
            owners.append([index for index, chunk in enumerate(chunks) for _ in chunk])
            chains.append(embed(torch.tensor([token for step in row["step_ids"] for token in step])).detach())
    losses = {name: torch.stack(parts).mean() for name, parts in values.items()}
    return losses | {"pmps": token_by_token(model.pmps, makers, chains, owners, trainer.args.position_bias_start / 2)}


def token_by_token(pmps, makers, chains, owners, bias):
    masks = [pad_sequence([torch.ones(len(x)) for x in side], batch_first=True).bool() for side in (makers, chains)]
    scores = pmps.scores(pad_sequence(makers, batch_first=True), masks[0])
    latent_codes = pmps.codes(scores, masks[0])
    signs = _fixed_axes(chains[0].shape[1], PLACES, chains[0].device).sign().T
    places = [[own[at + 1 :].count(owner) for at, owner in enumerate(own)] for own in owners]
    marked = [chain * signs[to_end] for chain, to_end in zip(chains, places, strict=True)]
    token_codes = pmps.codes(pmps.fixed_scores(pad_sequence(marked, batch_first=True), masks[1]), masks[1])
    losses = []
    for row, own in enumerate(owners):
        count = own[-1] + 1
        for code, owner in zip(token_codes[row], own, strict=False):
            match = (
                latent_codes[row, :count] @ code / pmps.match_temperature - bias * (torch.arange(count) - owner) ** 2
            )
            predicted = match.softmax(0) @ (scores[row, :count] / pmps.temperature).softmax(-1)
            losses.append(-(code * predicted.log()).sum())
    return torch.stack(losses).mean()


def assert_matches(trainer, logs, gradients, losses):
    trainer.model.zero_grad()
    sum(trainer.objective.weights[name] * loss for name, loss in losses.items()).backward()
    found = {name.removeprefix("loss/"): value for name, value in logs.items() if name.startswith("loss/")}
    assert found == pytest.approx({name: loss.item() for name, loss in losses.items()}, abs=2e-4)
    weights = {name: weight for name, weight in trainer.model.named_parameters() if weight.requires_grad}
    expected = {name: torch.zeros_like(w) if w.grad is None else w.grad for name, w in weights.items()}
    assert_close(gradients, expected, 1e-3)


@pytest.mark.parametrize("family", [*FAMILIES, *UNUSUAL])
def test_the_one_pass_and_its_gradients_equal_a_row_by_row_reference(family):
    # With so weak a position bias, a token also matches its own latent's neighbours.
    options = {"latent_noise": 0, "gate_weight": 0, "position_bias_start": 1, "step_decay": 0.7}
    options |= {"halt_target": "correct"} if family in UNUSUAL else {}
    trainer = trainer_for(scrambled(family), tokens_per_latent=CHUNK, **options)
    batch = trainer.data_collator(list(trainer.train_dataset))
    assert not batch["row_fits"].all() and len(batch["latent_mask"].sum(1).unique()) > 2
    logs, gradients = loss_and_gradients(trainer, step=8, total_steps=16)
    assert all(gradient.any() for name, gradient in gradients.items() if "step_encoder" in name or "thinker" in name)
    assert_matches(trainer, logs, gradients, row_by_row(trainer))


def test_pmps_tells_the_order_of_a_steps_tokens_and_the_step_target_does_not():
    def losses(step):
        trainer = trainer_for(
            scrambled(),
            rows=[
                {"prompt": prompt, "steps": [text], "completion": "2"} for prompt, text in (("4", step), ("5 ?", "6 0"))
            ],
        )
        return loss_and_gradients(trainer)[0]

    forwards, backwards = losses("1 2 3"), losses("3 2 1")
    assert forwards["loss/step_target"] == pytest.approx(backwards["loss/step_target"], abs=1e-5)
    assert forwards["loss/pmps"] != pytest.approx(backwards["loss/pmps"], abs=1e-3)


def test_commitment_sets_in_during_the_second_quarter_of_a_run():
    def share(step):
        logs = loss_and_gradients(trainer, step=step, total_steps=64)[0]
        return logs["loss/commitment"] / logs["loss/next_latent"]

    trainer = trainer_for(scrambled())
    assert [share(step) for step in (0, 16, 24, 32, 63)] == pytest.approx([0, 0, 0.5, 1, 1])


def test_a_large_constant_in_the_backbones_states_does_not_reach_the_latents_or_the_halting_head():
    def readings(offset):
        model = scrambled("gpt2")
        model.backbone.transformer.ln_f.bias.data += offset
        model = trainer_for(model).model
        output = model.generate(torch.tensor([[3, 4, 5]]), halt_threshold=None, return_dict_in_generate=True)
        return {"latents": output.latents, "ready": model.halt_head(output.latent_states)}

    assert_close(readings(20.0), readings(0.0), 1e-3)


def test_a_model_that_is_trained_further_keeps_its_scaling():
    model = trainer_for(scrambled()).model
    before = model.thinker.scaler.mean.clone()
    trainer_for(model, rows=generate_rows("graph", size=8))
    assert before.any() and torch.equal(model.thinker.scaler.mean, before)


def test_an_update_on_the_written_chain_is_the_stock_loss_on_every_step():
    trainer = trainer_for(scrambled(), gate_weight=0)
    model, (logs, gradients) = trainer.model, loss_and_gradients(trainer, step=1)
    losses, newline = [], model.tokenizer("\n", add_special_tokens=False).input_ids
    for row in filter(lambda row: row["step_ids"], trainer.train_dataset):
        chain = newline + [token for step in row["step_ids"] for token in step + newline]
        target = torch.tensor([*chain, *model.config.cue_ids, *row["answer_ids"], model.tokenizer.eos_token_id])
        logits = model.backbone(torch.cat([torch.tensor(row["prompt_ids"]), target[:-1]])[None]).logits[0]
        losses += F.cross_entropy(logits[-len(target) :], target, reduction="none")
    assert_matches(trainer, logs, gradients, {"teacher": torch.stack(losses).mean()})


@pytest.mark.parametrize("step", [0, 1], ids=["latents", "written chain"])
def test_accumulation_and_checkpointing_change_no_gradient_with_the_noise_on(step):
    def gradients(batches=1, checkpoints=False):
        # PMPS balances its codes over each micro-batch.
        trainer = trainer_for(scrambled(), pmps_weight=0, exit_weight=1)
        trainer.model.checkpoints_layers = checkpoints
        return loss_and_gradients(trainer, batches, step)[1]

    whole = gradients()
    assert any(gradient.any() for name, gradient in whole.items() if name.startswith("exit_maps"))
    assert_close(gradients(batches=4), whole)
    assert_close(gradients(checkpoints=True), whole)


def test_the_noise_is_gaussian_and_new_for_each_latent_row_and_update():
    batch = {"latent_indices": torch.arange(64) % 8, "latent_seeds": torch.arange(64) // 8 * 1_234_567}
    noise = torch.cat([gaussian_noise(batch, 2048, step) for step in (0, 1)])
    assert abs(noise.mean()) < 0.01 and abs(noise.std() - 1) < 0.01 and abs(noise.pow(4).mean() - 3) < 0.1
    assert (torch.corrcoef(noise) - torch.eye(128)).square().mean().sqrt() < 1.5 / 2048**0.5
    quiet, noisy = (loss_and_gradients(trainer_for(scrambled(), latent_noise=level))[0] for level in (0, 0.3))
    assert abs(quiet["loss/answer"] - noisy["loss/answer"]) > 1e-3


class AttentionCalls(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.masks = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is F.scaled_dot_product_attention:
            self.masks.append(kwargs.get("attn_mask"))
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("step", [0, 1], ids=["latents", "written chain"])
def test_an_update_with_60_latents_attends_once_in_each_layer_and_builds_no_mask(step):
    rows = [{"prompt": "3 + 5 ?", "steps": ["1"] * count, "completion": "1"} for count in (60, 7)]
    trainer = trainer_for(latent_model(num_latent_steps=60, base={"max_position_embeddings": 512}), rows=rows)
    with AttentionCalls() as calls:
        loss_and_gradients(trainer, step=step)
    assert calls.masks == [None] * len(decoder_layers(trainer.model.backbone))


@pytest.mark.parametrize("most", [1, 3, 7, 100])
def test_every_token_is_in_one_chunk_in_order(most):
    steps = [[1, 2, 3, 4, 5, 6, 7], [8], [], [9, 10, 11], [12, 13, 14, 15]]
    chunks = chunk_chain(steps, 3, most)
    assert [token for chunk in chunks for token in chunk] == list(range(1, 16))
    assert all(chunks) and len(chunks) == min(most, 7)
    assert most < 7 or chunks == [[1, 2, 3], [4, 5, 6], [7], [8], [9, 10, 11], [12, 13, 14], [15]]


def test_every_token_of_a_long_chunk_moves_its_latent_and_its_step_target():
    def losses(first):
        rows = [{"prompt": "3 ?", "steps": [f"{first} " + "1 " * 70, "2"], "completion": "1"}]
        trainer = trainer_for(latent_model(num_latent_steps=1), rows=rows, tokens_per_latent=100, latent_noise=0)
        return loss_and_gradients(trainer)[0]

    one, other = losses("3"), losses("5")
    assert all(abs(one[name] - other[name]) > 1e-5 for name in ("loss/next_latent", "loss/step_target"))


def test_short_steps_get_one_latent_each_and_long_ones_several():
    assert choose_tokens_per_latent([[[0] * 12] * 5]) == 16
    assert choose_tokens_per_latent([[[0] * 400]]) == 8
    assert 100 <= choose_tokens_per_latent([[[0] * 400], [[0]] * 9], max_latents=4) < 125


@pytest.mark.parametrize("kind", TEMPLATES)
def test_a_thinking_model_is_trained_on_the_sequence_that_generate_feeds(kind):
    model, _ = chat_model(TEMPLATES[kind])
    trainer, fed = trainer_for(model, rows=[ROW]), []
    with decoder_layers(model.backbone)[0].self_attn.register_forward_pre_hook(
        lambda _, args, kwargs: fed.append(kwargs["hidden_states"][0]), with_kwargs=True
    ):
        loss_and_gradients(trainer)
        prompt = chat_inputs(model)
        model.score(prompt, torch.tensor([[*trainer.train_dataset[0]["answer_ids"], 1]]), halt_threshold=None)
    trained, answered = fed[0], torch.cat(fed[1:])
    is_latent = torch.zeros(len(trained), dtype=torch.bool)
    is_latent[trainer.data_collator(list(trainer.train_dataset))["latent_positions"]] = True
    assert is_latent.sum() == 2
    assert_close(trained[~is_latent], answered[~is_latent])


def chat_inputs(model):
    return model.tokenizer.apply_chat_template(USER, add_generation_prompt=True, return_tensors="pt").input_ids


class LatentNorm(torch.nn.Module):
    def forward(self, states):
        self.seen = states
        return states.latent_states.square().mean(), {}


def test_a_users_term_sees_each_rows_own_latents():
    rows, term = generate_rows("chain", size=4), LatentNorm()
    options = {"extra_losses": {"mine": (term, 1.0)}, "latent_training": "teacher_forced"}
    loss_and_gradients(trainer_for(latent_model(num_latent_steps=5), rows=rows, **options))
    counts = [len(row["steps"]) for row in rows]
    assert term.seen.latent_mask.sum(1).tolist() == counts == term.seen.latents.any(-1).sum(1).tolist()
    logits = term.seen.model.readout(term.seen.latent_outputs)
    assert_close(logits, term.seen.model.get_output_embeddings()(term.seen.latent_states))


def test_without_halting_every_row_takes_every_latent():
    trainer = trainer_for(latent_model(num_latent_steps=5), rows=uneven_rows(), halt_weight=0)
    assert trainer.data_collator(list(trainer.train_dataset))["latent_mask"].sum(1).tolist() == [5] * 12
    assert trainer.model.config.halt_threshold is None


@pytest.mark.parametrize("method", ["readable", "teacher_forced"])
def test_an_update_enters_at_most_25_files(method):
    """From one update's end to the next one's: collating, the pass, the optimizer, the callbacks and the log."""
    entered, package = set(), Path(hf_latent.__file__).parent

    class Trace(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            sys.setprofile((lambda frame, *_: entered.add(frame.f_code.co_filename)) if state.global_step < 3 else None)

    options = {"latent_training": method, "max_steps": 3, "per_device_train_batch_size": 2}
    trainer = trainer_for(latent_model(), peft_config=lora(), **options)
    trainer.add_callback(Trace())
    trainer.train()
    ours = sorted(str(path.relative_to(package)) for path in map(Path, entered) if path.is_relative_to(package))
    assert "training/runtime/muon.py" in ours and len(ours) <= 25, ours
