import gc
import os
import tempfile

# Before any Hugging Face import: no test may use the network or the user's caches.
_home = tempfile.TemporaryDirectory(prefix="hf_latent-tests-")
os.environ.update(HF_HOME=_home.name, HF_HUB_OFFLINE="1", HF_HUB_DISABLE_XET="1", OMP_NUM_THREADS="1")
os.environ["NO_PROXY"] = "127.0.0.1"
for _name in ("OPENAI_API_KEY", "HF_TOKEN", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "HF_MODULES_CACHE"):
    os.environ.pop(_name, None)

import pytest  # noqa: E402
import torch  # noqa: E402


@pytest.fixture(scope="module", autouse=True)
def cheap_garbage_collection():
    # Trainer often collects garbage, which would else walk through everything that was imported so far.
    gc.set_threshold(100_000)
    gc.collect()
    gc.freeze()


# gpt2, llama, mistral and gemma3_text already have positions in a table, rotary ones, windows and capped logits.
SLOW_FAMILIES = ("qwen3", "gpt_neox", "phi3", "mixtral")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        family = item.callspec.params.get("family") if hasattr(item, "callspec") else None
        if family in SLOW_FAMILIES and item.path.name != "test_contract.py":
            item.add_marker(pytest.mark.slow)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
