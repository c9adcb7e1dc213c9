"""GRPO: what is sampled is what is scored, and the loss is the plain one."""

import json
import math
from collections import Counter

import pytest
import torch
from torch.nn import functional as F
from transformers import AutoModel

from hf_latent import LatentGRPOConfig, LatentGRPOTrainer
from hf_latent.cli import main
from hf_latent.data.tasks import generate_rows
from hf_latent.training.grpo.policy import CUT_TEMPERATURE, Rollout, sample, score
from hf_latent.training.grpo.rewards import advantages

from ..helpers import assert_close, latent_model, lora, trainer_for
from .models import ROWS, decoder_after, gate_after, random_model, whole_pass

QUESTIONS = [{"prompt": row["prompt"], "answer": row["completion"]} for row in ROWS]


def config(folder="unused", **options):
    usual = {"max_steps": 2, "per_device_train_batch_size": 8, "num_generations": 4, "use_cpu": True}
    usual |= {"save_strategy": "no", "disable_tqdm": True, "logging_steps": 1, "temperature": 1.5}
    return LatentGRPOConfig(str(folder), **usual | options)


def by_ids(completion_ids, **_):
    return [sum(ids) % 7 for ids in completion_ids]


def one_by_one(model, rollout, temperature):
    """The log-probability of each choice, and the chunk loss, from the stock backbone."""
    chunks, answer, cue = rollout.reply.thought_ids, rollout.reply.token_ids, model.config.cue_ids
    has_cue = [token for chunk in chunks for token in chunk][-len(cue) :] == cue
    fed = chunks if has_cue else [*chunks, *([token] for token in cue)]
    logits, states = whole_pass(model, rollout.prompt, fed, answer[:-1])
    head, text, found = (logits / temperature).log_softmax(-1), list(rollout.prompt), []
    whole, loss = [*text, *(token for chunk in fed for token in chunk)], 0
    for index, chunk in enumerate(chunks):
        found.append(head[index, chunk[0]])
        for size, token in enumerate(chunk, 1):
            text.append(token)
            shares = decoder_after(model, states[index], text, chunk[:size])
            other = shares.pop(None)
            if size < len(chunk):
                weights = {key: share ** (1 / temperature) for key, share in shares.items()}
                found.append((weights[chunk[size]] / sum(weights.values())).log().float())
            if size < 16 and token != 1 and text[len(rollout.prompt) :][-len(cue) :] != cue:
                gate, following = gate_after(model, text, chunk[:size]), whole[len(text)]
                is_right = max(shares, key=shares.get) == following
                loss -= (shares.get(following, other) * (gate if is_right else 1 - gate)).log().float()
                least = min(gate, max(shares.values())).float()
                margin = (least.logit(1e-7) - torch.tensor(model.config.chunk_threshold).logit()) / CUT_TEMPERATURE
                found.append(F.logsigmoid(margin if size < len(chunk) else -margin))
    return torch.stack([*found, *(head[len(fed) + at, token] for at, token in enumerate(answer))]), loss


@pytest.mark.slow
def test_replies_are_sampled_as_often_as_they_are_scored(reader):
    reader.generation_config.update(top_k=1, repetition_penalty=2.0)
    args, prompt, count = config(), reader.tokenizer(ROWS[0]["prompt"]).input_ids, 1500
    args.temperature, reader.config.num_latent_steps, args.max_completion_length = 1.4, 8, 5
    replies = sample(reader, [prompt] * count, args, 0)
    kinds = {str((one.thought_ids, one.token_ids)): one for one in replies}
    common = Counter(str((one.thought_ids, one.token_ids)) for one in replies).most_common(4)
    scored = score(reader, [Rollout(prompt, kinds[kind]) for kind, _ in common], args)[0].sum(1).exp().tolist()
    assert 0.05 < scored[0] < 0.95
    for (_, times), share in zip(common, scored, strict=True):
        assert abs(times - share * count) < 4 * math.sqrt(share * count) + 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("values", "latent_cost", "expected"),
    [
        ([1, 1, 1, 0, 0, 0, 1, 1], 0.01, [0.15, 0, 0, 0.15]),
        ([2, 2, 1, 1, 1, 2, 0, 0], 1, [0.3, 0, 0, 0]),
        ([1] * 8, 0, [0] * 4),
        ([0] * 8, 0.01, [0] * 4),
    ],
)
def test_chunks_grow_only_on_questions_whose_replies_all_get_the_best_reward(
    checkpoint, tmp_path, values, latent_cost, expected
):
    trainer = LatentGRPOTrainer(
        checkpoint, by_ids, config(tmp_path, num_generations=2, latent_cost=latent_cost), QUESTIONS
    )
    trainer._rewards = lambda *_: values
    (batch,), _ = trainer.get_batch_samples(iter(trainer.get_train_dataloader()), 1, "cpu")
    assert [one.growth for one in batch["rollouts"]] == pytest.approx([value for value in expected for _ in range(2)])


@pytest.mark.slow
@pytest.mark.parametrize(("beta", "latent_cost"), [(0, 0), (0.3, 0.01)])
def test_the_loss_and_its_gradients_equal_a_plain_reference(checkpoint, tmp_path, beta, latent_cost):
    args = config(tmp_path, beta=beta, latent_cost=latent_cost, gradient_accumulation_steps=2, num_generations=8)
    args.per_device_train_batch_size = 4
    trainer, start = LatentGRPOTrainer(checkpoint, by_ids, args, QUESTIONS), AutoModel.from_pretrained(checkpoint)
    model = trainer.model
    with torch.no_grad():
        for weight in (weight for weight in model.parameters() if weight.requires_grad):
            weight.add_(0.003 * torch.randn_like(weight))
    batches, tokens = trainer.get_batch_samples(iter(trainer.get_train_dataloader()), 2, "cpu")
    trainer.current_gradient_accumulation_steps = 2
    for one in batches[0]["rollouts"]:
        one.growth = 15 * latent_cost
    loss = sum(trainer.training_step(model, batch, tokens) for batch in batches)
    gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    model.zero_grad()

    rollouts, expected = [one for batch in batches for one in batch["rollouts"]], 0
    rewards = [0 if one.reply.cut_off else sum(one.reply.token_ids) % 7 for one in rollouts]
    rewards = [value - latent_cost * one.reply.latents for value, one in zip(rewards, rollouts, strict=True)]
    rewards = torch.tensor(
        [min(rewards) if o.reply.cut_off else r for r, o in zip(rewards, rollouts, strict=True)]
    ).float()
    for one, advantage in zip(rollouts, (rewards - rewards.mean()) / (rewards.std() + 1e-4), strict=True):
        (own, chunk_loss), (theirs, _) = (one_by_one(policy, one, 1.5) for policy in (model, start))
        gap = theirs.detach() - own
        expected += (-advantage * own + beta * (gap.exp() - gap - 1)).sum()
        expected += one.growth * chunk_loss
    (expected := expected / sum(one.reply.thought_tokens + len(one.reply.token_ids) for one in rollouts)).backward()
    assert rewards.std() > 0 and loss.item() == pytest.approx(expected.item(), abs=1e-4)
    assert gradients["codec.gate.output.weight"].any() and gradients["codec.head.weight"].any()
    assert_close(gradients, {name: w.grad for name, w in model.named_parameters() if w.grad is not None}, 5e-4)


def test_a_reply_that_was_cut_off_is_never_rewarded():
    rewards, cut = torch.tensor([[-3.0, -1, 0], [1, 0, 0]]), torch.tensor([[False, False, True]] * 2)
    found = advantages(rewards, torch.tensor([[9, 9, 1]] * 2), cut, config(latent_cost=0.1))
    assert (found[:, 2] == found.amin(1)).all() and (found[:, 2] < 0).all()


def test_a_reward_gets_trls_arguments_and_the_rows_own_columns(checkpoint, tmp_path):
    def mine(prompts, completions, completion_ids, solution, trainer_state, **_):
        seen.append((prompts[0], completions[0][0]["role"], solution[0], len(completion_ids)))
        return [None] * len(prompts)

    seen, chat = [], [{"role": "user", "content": "1 + 1 ?"}]
    rows = [{"prompt": chat, "solution": ["2", "two"]}] * 2
    LatentGRPOTrainer(checkpoint, mine, config(tmp_path, max_steps=1), rows).train()
    assert seen == [(chat, "assistant", ["2", "two"], 8)]


@pytest.mark.slow
def test_a_run_with_lora_resumes_exactly_and_keeps_its_reference(checkpoint, tmp_path):
    def trainer(model):
        args = config(tmp_path, max_steps=5, beta=0.5, learning_rate=1e-2, save_strategy="steps", save_steps=3)
        return LatentGRPOTrainer(model, by_ids, args, QUESTIONS, peft_config=lora())

    (whole := trainer(checkpoint)).train()
    divergences = [entry["loss/kl"] for entry in whole.state.log_history if "loss/kl" in entry]
    assert divergences[0] == 0 < divergences[-1]
    (resumed := trainer(tmp_path / "checkpoint-3")).train(tmp_path / "checkpoint-3")
    assert_close(resumed.model.state_dict(), whole.model.state_dict(), 0)
    resumed.args.latent_cost = 0.1
    with pytest.raises(ValueError, match=r"was trained with latent_cost=0\.0; resume with the same"):
        resumed.train(tmp_path / "checkpoint-3")


@pytest.mark.slow
def test_the_command_measures_again_what_was_calibrated(reader, tmp_path, capsys):
    reader.config.error_bound = {"max_error_rate": 0.9, "confidence": 0.9, "unsure_below": 0.123}
    reader.config.chunk_threshold, reader.config.num_latent_steps = 0.61, 12
    reader.save_pretrained(tmp_path / "start")
    rows = [{"question": row["prompt"], "answer": row["completion"]} for row in generate_rows("chain", "test", 120)]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    flags = f"--model_name_or_path {tmp_path}/start --dataset_name {tmp_path}/rows.json --output_dir {tmp_path}/out"
    assert main(["grpo", *flags.split(), "--max_steps", "1", "--use_cpu"]) == 0
    saved = AutoModel.from_pretrained(tmp_path / "out").config
    assert (saved.error_bound["rows"], saved.familiar["questions"]) == (6, 108)
    assert saved.chunk_threshold != 0.61 and "by GRPO" in (tmp_path / "out/README.md").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": lambda: trainer_for(latent_model()).model}, "has teacher_forced latents"),
        ({"rows": ["1 + 1 ?", "2 ?"]}, "no answer for the default reward"),
        ({"rows": QUESTIONS[:1]}, "takes 2 questions"),
        ({"rows": [*QUESTIONS, {"prompt": "4 + " * 900, "answer": "1"}]}, "position limit"),
        ({"args": {"num_generations": 3}}, "a multiple of num_generations"),
        ({"funcs": "org/reward-model"}, "must be functions"),
        ({"funcs": lambda prompts, **_: [math.nan] * len(prompts)}, "a finite number"),
    ],
)
def test_what_cannot_be_learnt_from_is_refused(options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        args, model = config(tmp_path, **options.get("args", {})), options.get("model", random_model)()
        LatentGRPOTrainer(model, options.get("funcs"), args, options.get("rows", QUESTIONS)).train()
