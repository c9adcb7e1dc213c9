"""Answers per second and latency under `transformers serve` or vLLM, on loopback, with GSM8K test questions.

  python benchmarks/serve.py
  python benchmarks/serve.py --device cuda --dtype bfloat16 --only 'latents, vLLM' 'chain, vLLM'

Token counts are forced to those of the real chains and answers, so the weights need no training. Each client sends its
next request when it has its answer. No question is asked of a server twice.
"""

import json
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from support.common import benchmark_rows, make_parser, open_backbone, report, written_ids

from hf_latent import LatentForCausalLM
from hf_latent.engines.vllm_plugin.exporting import export_vllm
from hf_latent.hub.exporting import export

# Each contender's way of reasoning, and its flags for `transformers serve`.
CONTENDERS = {
    "latents": ("latent", []),
    "latents, batched": ("latent", ["--continuous-batching"]),
    "chain, batched": ("explicit", ["--continuous-batching"]),
}
ON_VLLM = {"latents, vLLM": "latent", "chain, vLLM": "explicit"}
START_SECONDS = 600
CLIENT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
Ask = Callable[[str, int], float]


@contextmanager
def server(command: list[str], body: dict[str, Any]) -> Iterator[Ask]:
    """Yields a call that asks for so many tokens after a prompt, and returns its seconds."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    def ask(prompt: str, tokens: int) -> float:
        data = json.dumps(body | {"prompt": prompt, "max_tokens": tokens, "temperature": 0}).encode()
        url, start = f"http://127.0.0.1:{port}/v1/completions", time.perf_counter()
        with CLIENT.open(urllib.request.Request(url, data, {"Content-Type": "application/json"})) as reply:
            if (written := json.load(reply)["usage"]["completion_tokens"]) != tokens:
                raise RuntimeError(f"{command[0]} wrote {written} tokens, and not {tokens}")
        return time.perf_counter() - start

    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            deadline = time.monotonic() + START_SECONDS
            while process.poll() is None and time.monotonic() < deadline:
                with suppress(OSError):
                    ask("Ready?", 2)
                    break
                time.sleep(0.5)
            else:
                log.seek(0)
                raise RuntimeError(f"the server did not start:\n{log.read()[-3000:]}")
            yield ask
        finally:
            process.terminate()


def under_load(ask: Ask, requests: list[tuple[str, int]], clients: int) -> dict[str, float]:
    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        latencies = list(pool.map(lambda request: ask(*request), requests))
    median, p95 = np.percentile(latencies, [50, 95])
    return {"answers_per_second": len(requests) / (time.perf_counter() - start), "median": median, "p95": p95}


def measure(ask: Ask, requests: list[tuple[str, int]], system: str, args: Any) -> dict[str, Any]:
    results: dict[str, Any] = {}
    for name, prefix in (("no system prompt", ""), ("shared system prompt", system)):
        ask(prefix + "Ready?", 2)
        left = iter(requests)
        for clients in args.concurrency:
            asked = [next(left) for _ in range(request_count(clients, args))]
            results[f"{name}, {clients} at once"] = under_load(ask, [(prefix + text, n) for text, n in asked], clients)
    return results


def request_count(clients: int, args: Any) -> int:
    return max(clients * args.rounds, args.fewest_requests)


def main() -> None:
    parser = make_parser(__doc__, "serve", "HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--concurrency", type=int, nargs="+", default=[1, 8, 32])
    parser.add_argument("--rounds", type=int, default=2, help="Requests for each client.")
    parser.add_argument("--fewest_requests", type=int, default=4)
    parser.add_argument("--system_tokens", type=int, default=300)
    parser.add_argument("--only", nargs="+", choices=[*CONTENDERS, *ON_VLLM], help="By default all but vLLM's.")
    parser.add_argument("--vllm_flags", default="", help="More flags for `vllm serve`.")
    args = parser.parse_args()
    del args.repeats
    model = LatentForCausalLM.from_backbone(*open_backbone(args), num_latent_steps=6)
    # No token has this id, so every answer runs to its count.
    model.generation_config.eos_token_id = 2 * model.config.vocab_size
    rows = benchmark_rows(args.data, "test", sum(request_count(clients, args) for clients in args.concurrency))
    ids = written_ids(model, rows)
    examples = "\n".join(row["prompt"] for row in benchmark_rows(args.data, "train", 30))
    system = model.tokenizer.decode(model.tokenizer(examples).input_ids[: args.system_tokens]) + "\n\n"
    parts = {"latent": ["answer"], "explicit": ["chain", "cue", "answer"]}
    requests = {
        way: [(row["prompt"], sum(len(one[name]) for name in names)) for row, one in zip(rows, ids, strict=True)]
        for way, names in parts.items()
    }
    results: dict[str, Any] = {"mean_tokens": {way: np.mean([n for _, n in one]) for way, one in requests.items()}}
    for name, (way, flags) in CONTENDERS.items():
        if name in (args.only or [name]):
            with tempfile.TemporaryDirectory() as folder:
                model.config.reasoning = way
                model.save_pretrained(folder)
                command = [sys.executable, "-m", "transformers.cli.transformers", "serve", folder, *flags]
                command += ["--trust-remote-code", "--device", args.device, "--dtype", args.dtype]
                with server(command, {"model": folder}) as ask:
                    results[name] = measure(ask, requests[way], system, args)
    model.generation_config.eos_token_id, model.config.reasoning = model.tokenizer.eos_token_id, "latent"
    for name in filter(ON_VLLM.get, args.only or ()):
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(checkpoint := f"{folder}/checkpoint")
            write = export_vllm if ON_VLLM[name] == "latent" else partial(export, form="backbone")
            write(checkpoint, served := f"{folder}/served")
            command = [str(Path(sys.executable).with_name("vllm")), "serve", served, "--dtype", args.dtype]
            with server([*command, *args.vllm_flags.split()], {"model": served, "ignore_eos": True}) as ask:
                results[name] = measure(ask, requests[ON_VLLM[name]], system, args)
    report(args, results)


if __name__ == "__main__":
    main()
