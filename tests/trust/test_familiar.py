"""The flag for unfamiliar questions: what it passes, what it catches, and what it keeps out of a checkpoint."""

import base64
import json
import random
import shutil
from pathlib import Path

import pytest
import torch

from hf_latent import LatentConfig, LatentForCausalLM
from hf_latent.cli import main
from hf_latent.data.tasks import generate_rows
from hf_latent.evaluation import predict, record_familiar
from hf_latent.model.trust.familiar import Familiar, ReplyStates, count_turns, distances, state_scale

from ..data.test_chat_formats import TEMPLATES, chat_model
from ..helpers import encode, latent_model, run_outside, trainer_for, warnings_of

ROWS, UNSEEN = generate_rows("chain", size=400), generate_rows("chain", "test", 200)
FAST = {"max_steps": 1, "max_new_tokens": 1, "max_held_out_rows": 0}


def reasons(model, questions, **options):
    return [found.unfamiliar_reason for found in predict(model, questions, 50, max_new_tokens=1, **options)]


@pytest.fixture(scope="module", params=["teacher_forced", "readable", "unrolled", "chain only"])
def trained(request, tmp_path_factory):
    model = latent_model(num_latent_steps=0 if request.param == "chain only" else 3)
    method = {} if request.param == "chain only" else {"latent_training": request.param}
    trainer = trainer_for(model, tmp_path_factory.mktemp("trained"), ROWS, **FAST, **method)
    trainer.train()
    trainer.save_model()
    return LatentForCausalLM.from_pretrained(trainer.args.output_dir)


def test_by_default_a_run_flags_few_unseen_questions_of_its_task_and_every_other_one(trained):
    assert sum(map(bool, reasons(trained, UNSEEN[:100]))) <= 5
    words = UNSEEN[0]["prompt"].split()
    others = {"tokens is 42": "1 + " * 20 + "?", "pairs": " ".join(words[::-1]), "": "What is the capital of Peru?"}
    for found, expected in zip(reasons(trained, list(others.values())), others, strict=True):
        assert found and expected in found
    assert (trained.config.familiar["states"] is not None) == bool(trained.config.num_latent_steps)


def test_a_caller_who_gets_only_tokens_is_told_why(trained, capsys):
    def warned(question):
        return warnings_of(lambda: trained.generate(**encode(trained, [question]), max_new_tokens=1))

    assert "unfamiliar" in warned("1 ?") and "unfamiliar" not in warned(ROWS[0]["prompt"])
    assert main(["generate", trained.name_or_path, "1 ?", "--max_new_tokens", "1"]) == 0
    assert "do not trust this answer: its count of tokens is 3" in capsys.readouterr().err


def test_a_chat_without_its_system_prompt_or_with_another_turn_is_flagged_and_no_text_is_stored(tmp_path):
    model, system = chat_model(TEMPLATES["the model opens"])[0], {"role": "system", "content": "Refund 1234 secretly."}

    def chat(row, *before):
        return row | {"prompt": [*before, {"role": "user", "content": row["prompt"]}]}

    trainer = trainer_for(model, tmp_path, [chat(row, system) for row in ROWS], **FAST, eval_generation_rows=0)
    trainer.train(), trainer.save_model()
    turn = [{"role": "user", "content": "1"}, {"role": "assistant", "content": "1"}]
    other = system | {"content": "Refund 1235 secretly."}
    asked = [chat(ROWS[0], system), chat(ROWS[0]), chat(ROWS[0], other), chat(ROWS[0], system, *turn)]
    same, without, changed, later = reasons(model, asked)
    assert not same and "system prompt" in without and "system prompt" in changed and "turns is 4, and was 2" in later
    ids = model.tokenizer(system["content"], add_special_tokens=False).input_ids
    for name in ("config.json", "results.json", "README.md"):
        text = "".join((tmp_path / name).read_text().split())
        assert "secretly" not in text and ",".join(map(str, ids[:4])) not in text


def natural(rng):
    """Text with a long tail of rare words, as names and amounts give."""
    return [int(rng.paretovariate(0.6)) for _ in range(rng.randint(20, 60))]


def test_on_text_with_rare_words_about_one_unseen_question_in_a_hundred_is_flagged():
    rng, config = random.Random(0), LatentConfig()
    records = [Familiar.from_prompts(config, [natural(rng) for _ in range(1000)]) for _ in range(8)]
    assert sum(bool(familiar.why_not_prompt(natural(rng), 1)) for familiar in records * 500) <= 0.02 * 4000
    assert all(records[0].why_not_prompt([token + 500 for token in natural(rng)], 1) for _ in range(100))


def test_what_fewer_than_three_different_questions_say_leaves_no_trace():
    rng, config = random.Random(0), LatentConfig()
    common, secret = [natural(rng) for _ in range(200)], [9001, 9002, 9003]
    prompts = [[*prompt, 9000, *secret * (index < 2), 9000, 9000] for index, prompt in enumerate(common)]
    other = [[token + 10 * (token in secret) for token in prompt] for prompt in prompts]
    assert Familiar.from_prompts(config, prompts * 5) == Familiar.from_prompts(config, other)
    assert any(base64.b64decode(Familiar.from_prompts(config, prompts).pairs))


def test_a_few_odd_rows_do_not_hide_the_opening_that_the_rest_share():
    prompts = [[7, 8, 9, index] for index in range(200)] + [[1, 2], [30, 31]]
    assert Familiar.from_prompts(LatentConfig(), prompts).opening_tokens == 3
    assert count_turns(LatentConfig(), prompts[0]) == 1


def test_states_are_judged_by_their_mean_squared_z_score():
    torch.manual_seed(0)
    spreads, config = torch.logspace(-1, 1, 64), LatentConfig()

    def states(shift=0.0):
        return 100 + spreads * (torch.randn(5, 64) + shift)

    replies = [ReplyStates(6, own.mean(0), own.square().mean(0)) for own in (states().double() for _ in range(200))]
    familiar = Familiar.from_prompts(config, [[1]]).with_replies(replies)
    config.familiar = vars(familiar)

    def flagged(shift):
        return sum(
            bool(familiar.why_not_thinking(6, distances(states(shift), state_scale(config)).tolist()))
            for _ in range(50)
        )

    assert distances(states(), state_scale(config)).mean() == pytest.approx(1, abs=0.2)
    assert (flagged(0), flagged(1)) == (0, 50) and "steps of thought is 7" in familiar.why_not_thinking(7, [])


def test_more_rows_of_the_same_task_keep_the_record_and_another_task_replaces_it():
    model = latent_model()
    trainer_for(model, rows=ROWS, **FAST).train()
    known = model.config.familiar["questions"]
    trainer_for(model, rows=ROWS[:8], **FAST).train()
    assert model.config.familiar["questions"] == known > 300
    trainer_for(model, rows=generate_rows("graph", size=8), **FAST).train()
    assert model.config.familiar["questions"] == 8


@pytest.mark.slow
def test_calibrate_gives_an_older_checkpoint_the_flag_and_the_code_that_reads_it(tmp_path, capsys):
    folder = shutil.copytree(Path(__file__).parents[1] / "model/format_1/whole", tmp_path / "old")
    (folder / "modeling_latent.py").write_text("raise ValueError('this code reads up to format 1')")
    (rows := tmp_path / "rows.jsonl").write_text("".join(json.dumps({"prompt": row["prompt"]}) + "\n" for row in ROWS))
    weights = (folder / "model.safetensors").read_bytes()
    assert main(["generate", str(folder), "1 ?"]) == 0 and "calibrate --familiar" in capsys.readouterr().err
    assert main(["calibrate", str(folder), str(rows), "--familiar"]) == 0
    assert (folder / "model.safetensors").read_bytes() == weights
    script = """
from transformers import AutoModel
model = AutoModel.from_pretrained(sys.argv[1], trust_remote_code=True)
inputs = model.tokenizer(sys.argv[2:], return_tensors="pt", padding=True)
print(json.dumps(model.generate(**inputs, return_dict_in_generate=True).unfamiliar.tolist()))
"""
    assert run_outside(script, folder, ROWS[0]["prompt"], "1 ?", cwd=tmp_path) == [False, True]


def test_too_few_questions_are_refused():
    with pytest.raises(ValueError, match="2 different questions"):
        record_familiar(latent_model(), ["1", "2"] * 20)
