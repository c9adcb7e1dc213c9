"""Each term of unrolled training against its definition, computed row by row from plain uncached passes."""

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from torch.nn import functional as F
from transformers import PreTrainedTokenizerFast

from hf_latent import LatentForCausalLM
from hf_latent.model.backbone import padding
from hf_latent.model.backbone.structure import decoder_layers
from hf_latent.training.methods.token_exits.part import rank_tokens
from hf_latent.training.step import head_loss as head

from ..helpers import (
    FAMILIES,
    UNUSUAL,
    assert_close,
    backbone,
    exit_tokens,
    latent_model,
    lora,
    loss_and_gradients,
    scramble,
    states_of,
    uncached_thought,
    uneven_rows,
    unrolled_trainer,
    with_random_lora,
)

NO_EXITS = {"gate_weight": 0, "decisiveness_weight": 0}


def plain_pass(model, embeds):
    """Logits, each layer's raw output, and the final states."""
    layers = []
    hooks = [
        layer.register_forward_hook(lambda _, __, out: layers.append(out[0] if torch.is_tensor(out) else out[0][0]))
        for layer in decoder_layers(model.backbone)
    ]
    output = model.backbone(inputs_embeds=embeds[None], use_cache=False, output_hidden_states=True)
    for hook in hooks:
        hook.remove()
    return output.logits[0], torch.stack(layers), output.hidden_states[-1][0]


def reference_terms(model, rows, early):
    tokenizer, latents = model.tokenizer, model.config.num_latent_steps
    parts = {
        name: []
        for name in ("answer", "teacher", "distill", "step_target", "halt", "early", "gate", "decisiveness", "exit")
    }
    latent_states, chains, embeddings, allowed = [], [], [], exit_tokens(model)

    def ids(text):
        return tokenizer(text, add_special_tokens=False).input_ids

    def scored(name, head, targets):
        logits, layers, final = plain_pass(model, torch.cat([head, model.embed(torch.tensor(targets[:-1]))]))
        parts[name].append(F.cross_entropy(logits[len(head) - 1 :], torch.tensor(targets), reduction="none"))
        for layer in model.config.exit_layers if name != "early" else ():
            x, full = layers[layer, len(head) :], logits[len(head) :].detach().log_softmax(-1)
            guesses = [model.readout(model.exit_maps[str(layer)](state))[:, allowed] for state in (x.detach(), x)]
            inside, mass = full[:, allowed].log_softmax(-1), full[:, allowed].exp().sum(-1)
            kl = [
                mass * F.kl_div(guess.log_softmax(-1), inside, log_target=True, reduction="none").sum(-1)
                for guess in guesses
            ]
            confidence = model.exit_gates[layer](F.rms_norm(x.detach(), x.shape[-1:], eps=1e-6))[2]
            agrees = (allowed[guesses[0].argmax(-1)] == full.argmax(-1)).float()
            parts["gate"].append(kl[0] + F.binary_cross_entropy(confidence, agrees, reduction="none"))
            parts["decisiveness"].append(-(confidence - 0.5).abs())
            parts["exit"].append(kl[1])
        return logits, layers, final

    for row in rows:
        prompt, answer = torch.tensor(tokenizer(row["prompt"]).input_ids), [*ids(" " + row["completion"]), 1]
        thought, states = uncached_thought(model, prompt)
        logits, student, _ = scored("answer", thought, answer)
        if not (steps := row["steps"]):
            continue
        chain = [token for step in steps[:-1] for token in ids(step) + ids("\n")]
        chain = ids("\n") + chain if chain else []
        _, teacher, final = scored("teacher", model.embed(prompt), chain + model.config.cue_ids + answer)
        target = teacher[:, -len(answer)].detach()
        parts["distill"].append(
            (F.smooth_l1_loss(student[:, -len(answer)], target, reduction="none").mean(-1) / target.std(-1)).mean()[
                None
            ]
        )
        for i, group in enumerate(torch.arange(len(steps)).tensor_split(min(latents, len(steps)))):
            bag = [token for j in group for token in ids(steps[j])]
            shares = 0.7 ** torch.arange(len(bag)).flip(0)
            parts["step_target"].append(
                -(logits[len(prompt) + 1 + i].log_softmax(-1)[bag] * shares / shares.sum()).sum()[None]
            )
        is_right = logits[-len(answer) :].argmax(-1).tolist() == answer
        ready = torch.tensor([float(is_right and i + 1 >= min(len(steps), latents)) for i in range(latents)])
        parts["halt"].append(
            F.binary_cross_entropy(model.halt_head(torch.stack(states).detach()).sigmoid(), ready, reduction="none")
        )
        if len(steps) <= early:
            scored("early", uncached_thought(model, prompt, early)[0], answer)
        latent_states.append(torch.stack(states))
        chains.append(final[len(prompt) : len(prompt) + len(chain)])
        embeddings.append(model.embed(torch.tensor(chain, dtype=torch.long)))
    terms = {name: torch.cat(values).mean() for name, values in parts.items()}
    terms["halt"] = terms["halt"] + terms.pop("early")
    padded, targets, mask = (
        torch.nn.utils.rnn.pad_sequence(x, batch_first=True)
        for x in (chains, embeddings, [torch.ones(len(c)) for c in chains])
    )
    return terms | {"pmps": model.pmps(torch.stack(latent_states), padded, None, mask, 50.0, targets)[0]}


@pytest.mark.parametrize(
    ("family", "size"), [*((family, None) for family in FAMILIES), ("gpt2", 9), ("gemma3_text", 9)]
)
def test_every_term_and_gradient_equals_a_plain_row_by_row_reference(family, size, monkeypatch):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 5000)
    model, rows = with_random_lora(latent_model(family, num_latent_steps=2, exit_vocab_size=size)), uneven_rows()
    scramble(model.exit_gates, model.exit_maps, model.halt_head, std=0.05)
    trainer = unrolled_trainer(model, rows=rows, exit_weight=0.7, decisiveness_weight=0.01, exit_sample_size=1000)
    if size:
        rank_tokens(model, trainer.train_dataset, trainer.data_collator)
    logs, gradients = loss_and_gradients(trainer)

    model.zero_grad()
    terms = reference_terms(model, rows, early=1)
    sum(trainer.objective.weights[name] * value for name, value in terms.items()).backward()
    assert {name: logs[f"loss/{name}"] for name in trainer.objective.weights} == pytest.approx(
        {k: v.item() for k, v in terms.items()}, abs=1e-4
    )
    assert_close(
        gradients, {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}, 1e-3
    )


@pytest.mark.parametrize("family", ["gpt2", "gemma3_text", *UNUSUAL])
def test_without_lora_the_head_and_embeddings_get_the_reference_gradient(family, monkeypatch):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 5000)
    model, rows = latent_model(family, num_latent_steps=2), uneven_rows()
    trainer = unrolled_trainer(model, rows=rows, **NO_EXITS)
    gradients = loss_and_gradients(trainer)[1]
    model.zero_grad()
    terms = reference_terms(model, rows, early=1)
    sum(weight * terms[name] for name, weight in trainer.objective.weights.items()).backward()
    assert_close(
        gradients, {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}, 1e-3
    )


def test_accumulating_four_batches_gives_the_gradients_of_one():
    trainer = unrolled_trainer(with_random_lora(latent_model()), pmps_weight=0, exit_weight=1, exit_sample_size=2)
    (logs, gradients), (split_logs, split_gradients) = loss_and_gradients(trainer), loss_and_gradients(trainer, 4)
    assert split_logs == pytest.approx(logs, abs=1e-5)
    assert_close(split_gradients, gradients)


@pytest.mark.parametrize("family", FAMILIES)
def test_activation_checkpointing_changes_no_gradient_even_with_dropout(family):
    model = latent_model(family)
    # peft has no dropout for the experts' adapters.
    trainer = unrolled_trainer(
        model,
        peft_config=lora(lora_dropout=0.0 if family == "mixtral" else 0.2, init_lora_weights=False),
        exit_weight=1,
    )
    calls = []
    decoder_layers(model.backbone)[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    torch.manual_seed(0)
    expected, plain_calls = loss_and_gradients(trainer), len(calls)
    model.activation_checkpointing_enable()
    torch.manual_seed(0)
    assert_close(loss_and_gradients(trainer), expected, 1e-5)
    assert len(calls) == 3 * plain_calls


def test_as_many_parallel_iterations_as_latents_give_the_sequential_gradients():
    sequential, parallel = (
        loss_and_gradients(unrolled_trainer(latent_model(latent_iterations=count), halt_weight=0))
        for count in (None, 3)
    )
    assert_close(parallel, sequential)
    with pytest.raises(ValueError, match="halting needs sequential"):
        unrolled_trainer(latent_model(latent_iterations=2), halt_weight=1)


def test_the_prompt_is_read_once_padding_is_left_out_and_logits_are_only_for_labels(monkeypatch):
    monkeypatch.setattr(padding, "MIN_PADDING", 0.0)
    model, seen = latent_model(), {"mlp": 0, "head": 0}
    trainer = unrolled_trainer(model, step_target_weight=0, **NO_EXITS)
    for name, module in (("mlp", model.backbone.model.layers[0].mlp.up_proj), ("head", model.backbone.lm_head)):
        module.register_forward_hook(
            lambda _, __, out, name=name: seen.update({name: seen[name] + out.shape[:-1].numel()})
        )
    loss_and_gradients(trainer)
    batch = trainer.data_collator(list(trainer.train_dataset))
    student = 12 * (1 + 1 + 3 + 1 + len(model.config.cue_ids)) + batch["answer_mask"].sum()
    assert seen["mlp"] == batch["prompt_mask"].sum() + batch["teacher_mask"].sum() + student
    assert seen["head"] == (batch["answer_labels"] >= 0).sum() + (batch["teacher_labels"] >= 0).sum()


def test_the_full_logits_never_exist_at_once(monkeypatch):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 3000)
    model, sizes = latent_model(), []
    model.backbone.lm_head.register_forward_hook(lambda _, __, out: sizes.append(out.numel()))
    loss_and_gradients(unrolled_trainer(model, exit_weight=1))
    assert max(sizes) <= 3000 < sum(sizes) / 20


def test_the_gate_terms_do_not_move_the_backbone_and_the_exit_term_does():
    others = {f"{name}_weight": 0 for name in ("answer", "teacher", "distill", "pmps", "step_target")}
    for exit_weight in (0, 1):
        model = latent_model()
        trainer = unrolled_trainer(model, exit_weight=exit_weight, **others)
        trainer.compute_loss(model, trainer.data_collator(list(trainer.train_dataset))).backward()
        assert model.exit_maps["0"].weight.grad.any() and model.exit_gates[0].gate_proj.weight.grad.any()
        assert any(weight.grad is not None for weight in model.backbone.parameters()) == bool(exit_weight)


@pytest.mark.parametrize("splits_digits", [False, True])
@pytest.mark.parametrize("answer", ["72", "-3", "B"])
def test_distillation_is_at_the_position_that_predicts_the_first_real_token(splits_digits, answer):
    inner = Tokenizer(models.BPE())
    digits = [pre_tokenizers.Digits(individual_digits=True)] * splits_digits
    inner.pre_tokenizer, inner.decoder = (
        pre_tokenizers.Sequence([*digits, pre_tokenizers.ByteLevel(add_prefix_space=False)]),
        decoders.ByteLevel(),
    )
    inner.train_from_iterator(
        ["The answer is: 72 -3 B"],
        trainers.BpeTrainer(special_tokens=["<a>", "<e>"], initial_alphabet=pre_tokenizers.ByteLevel.alphabet()),
    )
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<e>")
    model = LatentForCausalLM.from_backbone(backbone(), tokenizer, num_latent_steps=2)
    rows = [
        {"prompt": "why", "steps": ["so", "thus"], "completion": answer},
        {"prompt": "longer why", "steps": ["a b c", "d"], "completion": "72"},
    ]
    trainer = unrolled_trainer(
        model,
        rows=rows,
    )
    states = states_of(trainer)

    space = " " if splits_digits and answer == "72" else ""
    assert tokenizer.decode(tokenizer.encode(" " + answer)[0]).isspace() == bool(space)
    written = torch.tensor(
        [token for text in ("why", "\n", "so", "\n", "The answer is:", space) for token in tokenizer.encode(text)]
    )
    thought = torch.cat(
        [
            uncached_thought(model, torch.tensor(tokenizer.encode("why")))[0],
            model.embed(torch.tensor(tokenizer.encode(space), dtype=torch.long)),
        ]
    )
    assert_close(states.teacher_states[0], plain_pass(model, model.embed(written))[1][:, -1])
    assert_close(states.student_states[0], plain_pass(model, thought)[1][:, -1])


@pytest.mark.slow
@pytest.mark.parametrize("target", ["correct", "steps"])
def test_a_row_that_its_latents_get_wrong_is_never_ready(target):
    rows = [{"prompt": f"{n} ?", "steps": ["1 + 1"] * 5, "completion": str(n)} for n in (1, 2)]
    model = latent_model()
    unrolled_trainer(
        model,
        rows=rows,
        max_steps=40,
    ).train()
    model.halt_head.ready.weight.data.zero_()
    pushes = []
    for batch in ([rows[0]], [rows[1] | {"completion": "6"}]):
        # At a bias of 0, each latent's gradient is 0.5 minus its label.
        model.halt_head.ready.bias.data.zero_()
        trainer = unrolled_trainer(model, rows=batch, halt_target=target, halt_weight=3)
        pushes.append(loss_and_gradients(trainer)[1]["halt_head.ready.bias"].item())
    assert pushes == pytest.approx([0.5, 1.5 if target == "correct" else 0.5])


@pytest.mark.parametrize("way", ["training", "score"])
def test_a_sure_model_sends_no_subnormal_numbers_back_through_its_head(way):
    model, sizes = latent_model(), []
    bias = torch.linspace(0, -200, model.config.vocab_size)

    def watch(_, __, logits):
        logits = logits + bias
        if logits.requires_grad:
            plain = logits.detach().softmax(-1).flatten()
            logits.register_hook(lambda gradient: sizes.append(torch.stack([plain, gradient.flatten().abs()])))
        return logits

    model.backbone.lm_head.register_forward_hook(watch)
    if way == "training":
        loss_and_gradients(unrolled_trainer(model, exit_weight=1))
    else:
        model.score(torch.tensor([[5, 6, 7]]), torch.tensor([[8, 9, 10]])).logprobs.sum().backward()
    found = torch.cat(sizes, dim=1)
    plain, ours = ((found > 0) & (found < torch.finfo().tiny)).sum(1)
    assert plain > 0 and ours == 0
