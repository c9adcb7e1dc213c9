import pytest
import torch

from hf_latent.evaluation import predict, predict_controls
from hf_latent.evaluation.inspection import inspect

from ..helpers import (
    QUESTIONS,
    assert_close,
    encode,
    generate,
    latent_model,
    uncached_thought,
    uneven_rows,
    unrolled_trainer,
    with_random_halting,
)


@pytest.fixture
def model():
    """Unrolled, since only such latents have a match with the chain to show."""
    trainer = unrolled_trainer(latent_model(), max_new_tokens=4, learning_rate=1e-4)
    trainer.train()
    return trainer.model


def test_latents_are_read_through_the_head_and_each_chain_token_is_shared_among_them(model):
    row = uneven_rows()[0]
    result = inspect(model, [row, {"prompt": "4"}])
    question, prompt = result.questions[0], encode(model, row["prompt"]).input_ids[0]
    logits = model.backbone(inputs_embeds=uncached_thought(model, prompt)[0][None]).logits[0, len(prompt) + 1 :][:3]
    assert [top[0][0] for top in question.latents] == [model.tokenizer.decode([token]) for token in logits.argmax(-1)]
    assert_close(torch.tensor(question.match).sum(0), torch.ones(len(question.chain)))
    assert "".join(question.chain).split() == " ".join(row["steps"]).split() and result.questions[1].chain_is_own
    assert question.answer == predict(model, [row])[0].answer and not result.warnings


def test_a_collapse_and_an_untrained_supervisor_are_reported(model):
    model.pmps.projector[3].weight.data.zero_()
    assert "Collapse: the latents use about 1.0 of 96" in inspect(model, uneven_rows()).warnings[0]
    assert "not trained with PMPS" in inspect(latent_model(), uneven_rows()[:1], max_new_tokens=2).warnings[0]


def test_the_page_shows_the_halt_keeps_text_as_text_and_loads_nothing(model):
    hostile = {"prompt": "<script>alert(1)</script>", "steps": ["<img>"], "completion": "</code><b>"}
    page = inspect(model, [hostile], halt_threshold=0.0).to_html("<script>")
    assert "&lt;script&gt;alert(1)" in page and f"z1 · {len(model.exit_gates)} layers · halted here" in page
    assert not any(text in page for text in ("<script", "<img", "</code><b>", "src=", "href=", "url("))


def test_fewer_latents_halves_each_rows_own_count():
    model = with_random_halting(num_latent_steps=8, halt_threshold=0.5, trained_halt_threshold=0.5)
    rows = [{"prompt": question} for question in QUESTIONS]
    counts = [one.latents for one in predict(model, rows, max_new_tokens=3)]
    fewer = predict_controls(model, rows, max_new_tokens=3)["fewer_latents"]
    assert min(counts) <= 4 < max(counts) and [one.latents for one in fewer] == [count // 2 for count in counts]
    for row, count, found in zip(rows, counts, fewer, strict=True):
        assert found.token_ids == predict(model, [row], max_new_tokens=3, num_latent_steps=count // 2)[0].token_ids


def test_the_controls_change_the_latents_as_they_say(model):
    rows = [{"prompt": question} for question in QUESTIONS[:2]]
    controls = predict_controls(model, rows, batch_size=1)
    assert {name: results[0].latents for name, results in controls.items()} == {
        "no_latents": 0,
        "fewer_latents": 1,
        "other_latents": 3,
        "noise": 3,
    }
    others = []
    generate(model, QUESTIONS[1], latent_hook=lambda step, z: others.append(z))
    swapped = generate(model, QUESTIONS[0], 4, latent_hook=lambda step, z: others[step])
    assert (
        controls["other_latents"][0].token_ids
        == swapped.sequences[0, -4:].tolist()
        != predict(model, rows)[0].token_ids
    )
