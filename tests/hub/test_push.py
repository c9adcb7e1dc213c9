"""Through the real Hub client, in processes whose endpoint is the stand-in."""

import json
import os
from pathlib import Path

import pytest

from ..helpers import backbone, run_outside, tokenizer
from .stand_in import TOKEN, Hub

pytestmark = pytest.mark.slow

PUSH = """
from pathlib import Path
import os, urllib.request
from huggingface_hub import HfApi
from transformers import TrainerCallback
from hf_latent import LatentForCausalLM
from tests.helpers import generate, lora, scramble, trainer_for

folder, token = Path(sys.argv[1]), sys.argv[2]
model = LatentForCausalLM.from_backbone("org/base", token=token, num_latent_steps=2)
hub = {"hub_token": token, "push_to_hub": True, "save_strategy": "steps", "save_steps": 2, "max_new_tokens": 5}
hub["hub_strategy"] = "checkpoint"
trainer = trainer_for(model, folder / "run", peft_config=lora(), hub_model_id="me/during", **hub)
trainer.train()
trainer.evaluate([{"prompt": "4", "completion": "4"}])
trainer.hub_model_id = "me/private"
trainer.push_to_hub(private=True)
model.push_to_hub("me/model", token=token, revision="v2", subfolder="deep", include_backbone=True)
HfApi(token=token).upload_file(path_or_fileobj=b"Mine.", path_in_repo="README.md", repo_id="me/private")
trainer.push_to_hub()
tokens = model.generate(**model.tokenizer("3 + 5 ?", return_tensors="pt"))[0].tolist()
results = {"tokens": tokens, "errors": {}, "intact": {}}

def local_files():
    return {path.name: path.read_bytes() for path in (folder / "run").iterdir() if path.is_file()}

before = local_files()

def is_intact():
    # The card and the results name the repo.
    changed = {name for name, content in local_files().items() if content != before.get(name)}
    return local_files().keys() == before.keys() and changed <= {"README.md", "results.json"}

for failure in ("401", "404", "429", "500", "drop"):
    trainer.hub_model_id = f"me/fail-{failure}"
    try:
        trainer.push_to_hub()
    except OSError as error:
        results["errors"][failure] = str(error)
    results["intact"][failure] = is_intact()
try:
    trainer_for(model, hub_model_id="me/x", **hub | {"hub_token": "hf_wrong"})
except OSError as error:
    results["errors"]["token"] = str(error)
results["intact"]["token"] = is_intact()
trainer_for(model, folder / "flaky", hub_model_id="me/fail-500", max_steps=4, **hub).train()

class Release(TrainerCallback):
    def on_train_end(self, *args, **kwargs):
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(os.environ["HF_ENDPOINT"] + "/release")

every = {"hub_strategy": "all_checkpoints", "save_steps": 1, "save_total_limit": 1, "max_steps": 3}
slow = trainer_for(model, folder / "slow", hub_model_id="me/slow", **hub | every)
slow.add_callback(Release())
slow.train()
scramble(model.backbone.lm_head)
model.push_to_hub("me/changed", token=token)
print(json.dumps(results))
"""
LOAD = """
from transformers import AutoModel, AutoTokenizer

results = {}
for repo, options in json.loads(sys.argv[1]).items():
    model = AutoModel.from_pretrained(repo, trust_remote_code=True, token=sys.argv[2], **options)
    tokenizer = AutoTokenizer.from_pretrained(repo, trust_remote_code=True, token=sys.argv[2], **options)
    results[repo] = model.generate(**tokenizer("3 + 5 ?", return_tensors="pt"))[0].tolist()
print(json.dumps(results))
"""
REPOS = {"me/during": {}, "me/private": {}, "me/model": {"revision": "v2", "subfolder": "deep"}}


def environment(hub, home, offline="0"):
    return os.environ | {"HF_ENDPOINT": hub.url, "HF_HOME": str(home), "HF_HUB_OFFLINE": offline}


def publish_base(hub, folder, seed):
    backbone(seed=seed).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    (folder / "README.md").write_text("---\nlicense: mit\n---\n")
    return hub.commit("org/base", {path.name: path.read_bytes() for path in folder.iterdir()})


@pytest.fixture(scope="module")
def pushed(tmp_path_factory):
    folder, hub = tmp_path_factory.mktemp("hub"), Hub()
    revision = publish_base(hub, folder / "base", seed=0)
    hub.repos["org/base"]["private"] = True
    results = run_outside(
        PUSH, folder, TOKEN, cwd=Path(__file__).parents[2], env=environment(hub, folder / "home"), blocked=()
    )
    # The base moves on, and checkpoints must keep to the commit that they were trained on.
    publish_base(hub, folder / "base", seed=1)
    yield hub, folder, results | {"revision": revision}
    hub.shutdown()


def test_every_way_of_pushing_loads_without_the_package_and_then_offline(pushed, tmp_path):
    hub, _, results = pushed
    for offline in ("0", "1"):
        loaded = run_outside(
            LOAD, json.dumps(REPOS), TOKEN, cwd=tmp_path, env=environment(hub, tmp_path / "home", offline)
        )
        assert loaded == dict.fromkeys(REPOS, results["tokens"])


def test_shipped_code_pushes_itself_without_the_package(pushed, tmp_path):
    hub, _, results = pushed
    push = "from transformers import AutoModel\n"
    push += "AutoModel.from_pretrained('me/during', trust_remote_code=True, token=sys.argv[2])"
    push += ".push_to_hub('me/again', token=sys.argv[2])\n"
    repos, env = json.dumps({"me/again": {}}), environment(hub, tmp_path / "home")
    assert run_outside(push + LOAD, repos, TOKEN, cwd=tmp_path, env=env) == {"me/again": results["tokens"]}
    first, again = (
        {k: v for k, v in hub.files(repo).items() if k.endswith(".py") and "/" not in k}
        for repo in ("me/during", "me/again")
    )
    assert first == again and "latents_thinking.py" in again


def test_the_form_is_small_only_for_an_unchanged_hub_base(pushed):
    hub, _, results = pushed
    small, changed = (json.loads(hub.files(repo)["config.json"]) for repo in ("me/during", "me/changed"))
    assert (small["includes_backbone"], small["base_revision"], changed["includes_backbone"]) == (
        False,
        results["revision"],
        True,
    )


def test_repos_get_the_card_and_no_training_state_at_their_root(pushed):
    hub = pushed[0]
    files = hub.files("me/during")
    assert b"license: mit" in files["README.md"] and b"base_model: org/base" in files["README.md"]
    assert "optimizer.pt" not in files and "last-checkpoint/optimizer.pt" in files
    assert hub.repos["me/private"]["private"] and not hub.files("me/model")


def test_a_card_that_was_edited_on_the_hub_is_kept(pushed):
    assert pushed[0].files("me/private")["README.md"] == b"Mine."


@pytest.mark.parametrize(
    ("failure", "words"),
    [
        ("401", "hf auth login"),
        ("token", "HTTP 401"),
        ("404", "check the repo"),
        ("429", "wait"),
        ("500", "later"),
        ("drop", "connection failed"),
    ],
)
def test_a_hub_error_is_one_clear_line_and_the_local_checkpoint_stays(pushed, failure, words):
    results = pushed[2]
    assert words in results["errors"][failure] and "\n" not in results["errors"][failure]
    assert results["intact"][failure]


def test_a_hub_error_during_training_does_not_stop_it(pushed):
    assert (pushed[1] / "flaky/checkpoint-4/trainer_state.json").exists()


def test_training_goes_on_during_a_slow_push_and_checkpoints_that_were_rotated_away_still_arrive(pushed):
    hub, folder, _ = pushed
    assert {f"checkpoint-{step}/optimizer.pt" for step in (1, 2, 3)} <= hub.files("me/slow").keys()
    assert [path.name for path in (folder / "slow").iterdir()] == ["checkpoint-3"]


def test_weights_travel_as_large_files_and_an_evaluated_models_card_is_accepted(pushed):
    hub = pushed[0]
    assert hub.files("me/private")["model.safetensors"] in hub.large_files.values()
    assert any(b"model-index" in files.get("README.md", b"") for files in hub.commits.values())
