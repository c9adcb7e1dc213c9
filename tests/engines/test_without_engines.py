"""What needs neither engine installed."""

import json
import sys
from types import SimpleNamespace

import pytest

from hf_latent.cli import main
from hf_latent.engines import vllm_plugin

from ..helpers import latent_model, run_outside


@pytest.mark.slow
def test_a_missing_llama_cpp_is_one_line_with_the_install_command(tmp_path):
    latent_model().save_pretrained(tmp_path / "model")
    (tmp_path / "small").mkdir()
    script = """
import contextlib, io
from hf_latent.cli import main
with contextlib.redirect_stderr(io.StringIO()) as errors:
    codes = [main(words.split()) for words in ("export model small --form gguf", "serve small")]
print(json.dumps([codes, errors.getvalue().splitlines()[-2:]]))
"""
    codes, lines = run_outside(script, cwd=tmp_path, blocked=("llama_cpp",))
    assert codes == [1, 1] and all("run: pip install 'llama-cpp-python" in line for line in lines)


def test_an_untested_vllm_is_refused_by_name_only_when_it_loads_an_export(monkeypatch):
    registered = {}
    vllm = SimpleNamespace(__version__="0.37.1", ModelRegistry=SimpleNamespace(register_model=registered.__setitem__))
    monkeypatch.setitem(sys.modules, "vllm", vllm)
    vllm_plugin.register()
    monkeypatch.setattr(f"{vllm_plugin.__name__}.untested.version", lambda _: vllm.__version__)
    module, name = registered["HfLatentLlama"].split(":")
    with pytest.raises(ValueError, match="on vLLM 0.37.1; run: pip install vllm==0.36.0"):
        getattr(sys.modules[module], name)(vllm_config=None)


@pytest.mark.parametrize(
    ("family", "config", "flags", "message"),
    [
        ("gpt2", {}, "--form vllm", "and not with gpt2"),
        ("llama", {"num_latent_steps": 0}, "--form vllm", "needs no plugin"),
        ("llama", {"latent_iterations": 2}, "--form vllm", "has latent_iterations"),
        ("llama", {"reasoning": "mixed"}, "--form vllm", "reasoning='mixed'"),
        ("llama", {}, "--form vllm --quantize q8_0", "--quantize is for --form gguf"),
        ("llama", {}, "--form vllm --keep_adapters", "--keep_adapters is for"),
    ],
)
def test_an_export_that_would_be_wrong_is_refused(family, config, flags, message, tmp_path, capsys):
    latent_model(family, **config).save_pretrained(tmp_path / "model")
    assert main(["export", str(tmp_path / "model"), str(tmp_path / "out"), *flags.split()]) == 1
    assert message in capsys.readouterr().err and [path.name for path in tmp_path.iterdir()] == ["model"]


def test_an_export_for_vllm_is_greedy_as_its_checkpoint_and_is_not_taken_for_a_plain_model(tmp_path, capsys, caplog):
    latent_model(early_exit="skip", halt_threshold=0.7).save_pretrained(tmp_path / "model")
    out = tmp_path / "out"
    assert main(["export", str(tmp_path / "model"), str(out), "--form", "vllm"]) == 0
    config = json.loads((out / "latents/config.json").read_text())
    assert (config["early_exit"], config["halt_threshold"]) == ("off", 0.7) and "exits off" in caplog.text
    assert json.loads((out / "generation_config.json").read_text())["temperature"] == 0
    assert main(["eval", str(out), "task:chain"]) == 1 and "is a vllm export" in capsys.readouterr().err
