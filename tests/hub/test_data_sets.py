import bz2
import gzip
import json
import subprocess
import sys

import pytest

from .stand_in import TOKEN, Hub
from .test_push import environment

CSV = b"My title\nquestion;answer\nq;007\nr;NA\ns;1.50\n"
LINES = b'{"question": "q", "answer": "007"}\n{"question": "r", "answer": "NA"}\n{"question": "s", "answer": "1.50"}'
CLASSES = "{name: answer, dtype: {class_label: {names: ['007', NA, '1.50']}}}"
SETS = {
    "me/table": {"train.csv": CSV},
    "me/lines": {"train.jsonl.gz": gzip.compress(LINES)},
    "me/packed": {"train.jsonl.bz2": bz2.compress(LINES)},
    "me/classes": {
        "train.csv": b"question,answer\nq,0\nr,1\ns,2\n",
        "README.md": f"---\ndataset_info:\n  features: [{{name: question, dtype: string}}, {CLASSES}]\n---\n".encode(),
    },
}
LOAD = """
import json, sys
from hf_latent.data import load_examples

def answers(repo, split=None, **options):
    return [row["completion"] for row in load_examples(repo, split, token=sys.argv[1], **options)]

print(json.dumps([answers(repo) + answers(repo, "train[1:]", streaming=True) for repo in sys.argv[2:]]))
"""


@pytest.mark.slow
def test_text_files_on_the_hub_are_read_as_local_ones_also_as_streams_and_offline(tmp_path):
    hub = Hub()
    for repo, files in SETS.items():
        hub.commit(repo, files)
        hub.repos[repo]["private"] = True
    for offline in "01":
        command = [sys.executable, "-c", LOAD, TOKEN, *SETS]
        done = subprocess.run(command, env=environment(hub, tmp_path, offline), capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert json.loads(done.stdout) == [["007", "NA", "1.50", "NA", "1.50"]] * len(SETS)
    hub.shutdown()
