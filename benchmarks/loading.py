"""Seconds to load and tokenize 40,000 and 400,000 rows in GSM8K's shape, the first time and from the cache.

python benchmarks/loading.py
"""

import json
import tempfile
import time
from pathlib import Path

import datasets
from transformers import AutoConfig, AutoTokenizer

from hf_latent import LatentConfig, load_examples
from hf_latent.data.encoding import Encoder, encode_examples

MODEL = "openai-community/gpt2"


def main() -> None:
    encoder = Encoder(AutoTokenizer.from_pretrained(MODEL), LatentConfig(text_config=AutoConfig.from_pretrained(MODEL)))
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as folder:
        datasets.config.HF_DATASETS_CACHE = Path(folder)
        for size in (40_000, 400_000):
            rows = (
                {"question": f"What is {n} + 1, doubled?", "answer": f"{n} + 1 = {n + 1}\nDouble it.\n#### {2 * n + 2}"}
                for n in range(size)
            )
            (path := Path(folder, f"{size}.jsonl")).write_text("".join(json.dumps(row) + "\n" for row in rows))
            for run in ("first", "second"):
                start = time.perf_counter()
                encode_examples(load_examples(path), encoder, 1024, 0.0)
                print(f"{size:,} rows, {run} run: {time.perf_counter() - start:.2f} s")


if __name__ == "__main__":
    main()
