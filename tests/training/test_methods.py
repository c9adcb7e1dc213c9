"""CODI, SIM-CoT and Coconut, each against a plain transcription of its definition, and a user's own term."""

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional as F
from transformers import AutoModel, DynamicCache, TrainerCallback

from hf_latent import LossTerm
from hf_latent.evaluation import predict
from hf_latent.model.backbone import padding
from hf_latent.training.arguments import WEIGHTS

from ..helpers import (
    assert_close,
    final_states,
    latent_model,
    lora,
    loss_and_gradients,
    states_of,
    uncached_thought,
    uneven_rows,
    unrolled_trainer,
    with_random_lora,
)


def only(**weights):
    return {name: weights.get(name.removesuffix("_weight"), 0) for name in WEIGHTS}


def ids(model, text):
    return model.tokenizer(text, add_special_tokens=False).input_ids


def prompt_of(model, row):
    return torch.tensor(model.tokenizer(row["prompt"]).input_ids)


def continued(backbone, before, targets):
    """The cross-entropy of each target after the vectors `before`, and the pass's `hidden_states`."""
    embeds = torch.cat([before, backbone.get_input_embeddings()(torch.tensor(targets[:-1], dtype=torch.long))])
    output = backbone(inputs_embeds=embeds[None], use_cache=False, output_hidden_states=True)
    losses = F.cross_entropy(output.logits[0, -len(targets) :], torch.tensor(targets), reduction="none")
    return losses, torch.cat(output.hidden_states)


def assert_terms(trainer, reference, **update):
    logs, gradients = loss_and_gradients(trainer, **update)
    trainer.model.zero_grad()
    terms = reference()
    sum(trainer.objective.weights[name] * value for name, value in terms.items()).backward()
    assert {name: logs[f"loss/{name}"] for name in terms} == pytest.approx(
        {k: v.item() for k, v in terms.items()}, abs=1e-4
    )
    weights = dict(trainer.model.named_parameters())
    assert_close(gradients, {name: weights[name].grad for name in gradients}, 1e-3)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_codis_loss_is_that_of_its_authors(family):
    model, rows = with_random_lora(latent_model(family, step_joiner="space", projection_gain=1)), uneven_rows()

    def reference():
        student, teacher, pairs = [], [], []
        for row in rows:
            answer = [*ids(model, " " + row["completion"]), 1]
            ending, prompt = model.config.cue_ids + answer, prompt_of(model, row)
            thought = uncached_thought(model, prompt)[0][: -len(model.config.cue_ids)]
            losses, ours = continued(model.backbone, thought, ending)
            student.append(losses)
            if row["steps"]:
                losses, theirs = continued(
                    model.backbone, model.embed(prompt), ids(model, " ".join(row["steps"][:-1])) + ending
                )
                teacher.append(losses)
                pairs.append(torch.stack([ours[:, -len(answer)], theirs[:, -len(answer)].detach()]))
        entries = torch.stack(pairs).permute(2, 1, 0, 3)
        distill = torch.stack([F.smooth_l1_loss(ours, theirs) / theirs.std() for ours, theirs in entries]).mean()
        return {"codi_answer": torch.cat(student).mean(), "teacher": torch.cat(teacher).mean(), "codi_distill": distill}

    assert model.thinker.projection[-1].weight.unique().tolist() == [1]
    assert_terms(unrolled_trainer(model, rows=rows, **only(codi_answer=1, teacher=1, codi_distill=20)), reference)


@pytest.mark.slow
def test_sim_cots_decoder_writes_each_step_from_its_latent_alone():
    model, rows = with_random_lora(latent_model(num_latent_steps=5)), uneven_rows()
    trainer = unrolled_trainer(model, rows=rows, **only(sim_cot=1))
    # It comes after every latent.
    model.thinker.end.requires_grad_(False)

    def reference():
        losses = []
        for row in rows:
            prompt = prompt_of(model, row)
            latents = uncached_thought(model, prompt)[0][len(prompt) + 1 :]
            for latent, step in zip(latents, row["steps"], strict=False):
                losses.append(
                    continued(model.extra_losses["sim_cot"].decoder, latent[None], [*ids(model, step), 1])[0].mean()
                )
        return {"sim_cot": torch.stack(losses).mean()}

    assert_terms(trainer, reference)


@pytest.mark.parametrize(("step", "removed", "latents"), [(0, 0, 0), (2, 1, 2), (5, 2, 4), (7, 9, 4)])
def test_each_stage_of_coconut_replaces_more_steps_by_hidden_states(step, removed, latents):
    model, rows = latent_model(num_latent_steps=4, latent_projection=False), uneven_rows()
    trainer = unrolled_trainer(model, rows=rows, coconut_latents_per_step=2, **only(coconut=1))

    def reference():
        losses = []
        for row in rows:
            embeds = torch.cat([model.embed(prompt_of(model, row)), model.thinker.start[None]])
            for _ in range(latents):
                embeds = torch.cat([embeds, final_states(model, embeds)[-1:]])
            rest = [token for text in row["steps"][removed:] for token in ids(model, text) + ids(model, "\n")]
            rest = ids(model, "\n") * bool(rest and not removed) + rest + model.config.cue_ids
            before = torch.cat([embeds, model.thinker.end[None]])
            losses.append(continued(model.backbone, before, [*rest, *ids(model, " " + row["completion"]), 1])[0])
        return {"coconut": torch.cat(losses).mean()}

    assert_terms(trainer, reference, step=step, total_steps=8)


@pytest.mark.slow
def test_coconut_resets_the_optimizer_at_each_stage_and_its_checkpoint_writes_the_rest(tmp_path):
    class Watch(TrainerCallback):
        def on_step_begin(self, args, state, control, optimizer, **kwargs):
            fresh.extend([state.global_step] * (not optimizer.state))

    fresh, row = [], {"prompt": "1 + 2 * 3 - 1 ?", "steps": ["1 + 2 = 3", "3 * 3 = 2", "2 - 1 = 1"], "completion": "1"}
    model = latent_model(num_latent_steps=2, latent_projection=False)
    options = {"coconut_writes_rest": True, "max_steps": 60, "lr_scheduler_type": "constant"}
    trainer = unrolled_trainer(model, tmp_path, [row], eval_rows=[row], **options, **only(coconut=1))
    trainer.add_callback(Watch())
    trainer.train()
    trainer.save_model()
    (one,) = predict(loaded := AutoModel.from_pretrained(tmp_path), [row])
    assert fresh == [0, 20, 40] and loaded.config.reasoning == "mixed"
    assert (one.text.split()[:5], one.answer, one.latents) == (row["steps"][2].split(), "1", 2)
    assert trainer.evaluate()["eval_loss"] < 0.5


@pytest.mark.slow
@pytest.mark.parametrize("weights", [only(answer=1, sim_cot=1), only(coconut=1)], ids=["sim_cot", "coconut"])
def test_a_method_resumes_exactly_and_publishes_no_weights_of_its_own(weights, tmp_path):
    def run(resume):
        options = {"max_steps": 10, "save_strategy": "steps", "save_steps": 7, "peft_config": lora()}
        trainer = unrolled_trainer(latent_model("gpt2"), tmp_path, **options, **weights)
        trainer.train(resume)
        return trainer.model.state_dict()

    assert_close(run(None), run(str(tmp_path / "checkpoint-7")), 0)
    assert not any("decoder" in name for name in load_file(tmp_path / "checkpoint-7/model.safetensors"))


def test_a_users_term_with_a_count_is_not_changed_by_accumulation():
    class Length(LossTerm):
        passes = ("student",)

        def collate(self, rows, collator):
            return {"is_long": torch.tensor([len(row["step_ids"]) > 2 for row in rows])}

        def count(self, batch, update):
            return batch["is_long"].sum()

        def forward(self, states):
            return states.latent_states[states.batch["is_long"]][..., 0].sum(), {}

    trainer = unrolled_trainer(latent_model(), extra_losses={"length": (Length(), 1.0)}, **only(answer=1))
    assert_close(loss_and_gradients(trainer, 4), loss_and_gradients(trainer))
    assert "teacher" not in states_of(trainer).branches and loss_and_gradients(trainer)[0]["loss/length"]


@pytest.mark.parametrize("broken", ["padding", "cache"])
def test_a_fast_path_that_is_wrong_on_this_model_is_dropped_and_the_loss_stays_right(broken, monkeypatch, caplog):
    expected = loss_and_gradients(unrolled_trainer(latent_model(), exit_weight=1))
    model, update, unpack = latent_model(), DynamicCache.update, padding._Packer.unpack
    if broken == "cache":
        # Right values and a wrong gradient, as a recurrent layer that overwrites its state gives.
        monkeypatch.setattr(
            DynamicCache, "update", lambda *args, **kwargs: [x.detach() for x in update(*args, **kwargs)]
        )
    else:
        monkeypatch.setattr(
            padding._Packer, "unpack", lambda *args: None if (out := unpack(*args)) is None else out * 1.1
        )
    trainer = unrolled_trainer(model, exit_weight=1)
    assert trainer.objective.leaves_out_padding == ("several times slower" in caplog.text) == (broken == "cache")
    assert_close(loss_and_gradients(trainer), expected, 1e-3)
