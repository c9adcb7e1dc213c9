import json
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

from ..helpers import run_outside

pytestmark = pytest.mark.slow

DEMO = """
sys.path.insert(0, "site")
import hf_latent.cli

code = hf_latent.cli.main(["demo", "--max_steps", "2"])
print(json.dumps([code, hf_latent.__file__]))
"""


def test_the_demo_runs_from_a_built_wheel_and_writes_its_table(tmp_path):
    (wheel,) = WheelBuilder(str(Path(__file__).parents[2])).build(directory=str(tmp_path), versions=["standard"])
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    assert not list((tmp_path / "site").rglob("*.safetensors"))
    code, package = run_outside(DEMO, cwd=tmp_path, blocked=())
    assert code == 0 and (tmp_path / package).resolve().is_relative_to(tmp_path.resolve())
    accuracy = json.loads((tmp_path / "outputs/demo/results.json").read_text())["accuracy"]
    steps = [str(count) for count in range(4, 17)]
    assert [list(accuracy[name]) for name in ("latent", "chain_only", "answer_only")] == [steps] * 3
    assert (tmp_path / "outputs/demo/model/model.safetensors").exists()
