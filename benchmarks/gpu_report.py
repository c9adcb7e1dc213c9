"""The `gpu` tests, then every timing that needs only random weights, into one JSON. It downloads nothing.

  make gpu-report
  make gpu-report ARGS="--minutes 30"   # time for every compiled step
  make gpu-report ARGS="--toy"          # on a CPU, to check the script

The jobs run one after another, the most telling first, and the file is rewritten after each. One that fails, or that
finds no time left, is recorded as such. The exit status is 1 if a test failed or a job crashed. vLLM's tests and
timings come last, with minutes of their own, since each starts an engine.
"""

import argparse
import json
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
SHAPES = ("gpt2-shape", "llama-3.2-1b-shape", "qwen3-0.6b-shape")
FIRST, UNROLLED = ("readable", "teacher-forced", "stock LoRA", "GRPO"), ("ours, default", "CODI's schedule")
# The share of the time that one job may take.
LONGEST_JOB = 0.25
Job = tuple[str, list[str]]


def jobs(is_toy: bool) -> Iterator[Job]:
    """Each job's name, and its script with the options."""
    shapes, batches = (("toy",), (2,)) if is_toy else (SHAPES, (8, 128))
    steps = [(shape, rows) for rows in reversed(batches) for shape in shapes]

    def training(shape: str, rows: int, name: str) -> Job:
        return f"training/{shape}/batch {rows}/{name}", ["train_step", shape, "--rows", str(rows), "--run", name]

    yield from (training(*step, name) for step in steps for name in FIRST)
    for shape in shapes:
        yield f"answers/{shape}", ["latency", shape, "--questions", "1" if is_toy else "2", "--repeats", "1"]
        yield f"exits/{shape}", ["exit_costs", shape, "--passes", "2"]
    yield from (training(*step, name) for step in steps for name in UNROLLED)
    load = ["--concurrency", "2", "--only", "latents, batched"] if is_toy else ["--concurrency", "1", "32"]
    serving = [(f"serving/{shape}", ["serve", shape, "--rounds", "1", *load]) for shape in shapes]
    # Compiling takes minutes on a CPU, and the tests cover it there.
    compiled = [] if is_toy else [training(*step, "ours, compiled") for step in steps]
    yield from [*serving[:1], *compiled[:1], *serving[1:], *compiled[1:]]


def vllm_jobs() -> Iterator[Job]:
    load = ["--rounds", "4", "--concurrency", "1", "32", "--vllm_flags", "--max-model-len 1024"]
    for shape in SHAPES[1:]:
        yield f"vllm/{shape}", ["serve", shape, *load, "--only", "latents, vLLM", "chain, vLLM"]


def _run_script(script: str, argv: list[str], log: str) -> None:
    # A group of its own, so that a server which it starts is stopped with it.
    os.setpgrp()
    with Path(log).open("w") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    sys.argv = [script, *argv]
    runpy.run_path(script, run_name="__main__")


def run_job(words: list[str], shared: list[str], seconds: float) -> dict[str, Any]:
    """In a fork of a process that has imported the libraries, but has not touched the GPU."""
    script, shape, *options = words
    with tempfile.TemporaryDirectory() as folder:
        output, log = Path(folder, "output.json"), Path(folder, "log")
        argv = ["--model", shape, "--output", str(output), *shared, *options]
        process = multiprocessing.get_context("forkserver").Process(
            target=_run_script, args=(str(HERE / f"{script}.py"), argv, str(log))
        )
        process.start()
        process.join(seconds)
        status = process.exitcode
        with suppress(ProcessLookupError):
            os.killpg(process.pid or 0, signal.SIGKILL)
        process.kill()
        if status == 0:
            return json.loads(output.read_text())
        if status is None:
            return {"not_run": f"stopped after {seconds:.0f} s"}
        text = log.read_text(errors="replace")
        return {"not_run": "out of memory"} if "OutOfMemoryError" in text else {"error": text[-2000:]}


def run_tests(file: str, workers: int, seconds: float) -> dict[str, Any]:
    brief = ["-q", "--tb=line", "--show-capture=no", "--disable-warnings"]
    command = [sys.executable, "-m", "pytest", *brief, "-n", str(workers), HERE.parent / "tests" / file]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=seconds, cwd=HERE.parent)
    except subprocess.TimeoutExpired:
        return {"not_run": f"stopped after {seconds:.0f} s"}
    if done.returncode:
        return {"error": done.stdout[-4000:]}
    summary = done.stdout.splitlines()[-1]
    return {"results" if "passed" in summary else "not_run": summary}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=8.5, help="When to stop.")
    parser.add_argument("--vllm_minutes", type=float, default=40, help="How long vLLM may take after that.")
    parser.add_argument("--toy", action="store_true", help="A tiny shape, on the CPU.")
    parser.add_argument("--output", type=Path, default=Path("outputs/benchmarks/gpu_report.json"))
    args, start = parser.parse_args(), time.monotonic()
    if not args.toy and subprocess.run([sys.executable, "-c", "import torch; torch.ones(1, device='cuda')"]).returncode:
        parser.error("there is no CUDA device; --toy runs a tiny shape on the CPU")
    os.environ |= {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0"}
    multiprocessing.set_forkserver_preload(["hf_latent.cli.options", "hf_latent.training"])
    shared = ["--data", "generated", *(["--repeats", "1"] if args.toy else ["--device", "cuda", "--dtype", "bfloat16"])]
    args.output.parent.mkdir(parents=True, exist_ok=True)
    report: dict[str, Any] = {}

    def record(name: str, result: dict[str, Any]) -> None:
        report.update({key: result.pop(key) for key in ("hardware", "versions") if key in result} | {name: result})
        args.output.write_text(json.dumps(report, indent=2) + "\n")
        print(f"{time.monotonic() - start:4.0f} s  {name}: {result.get('not_run') or result.get('error') or 'done'}")

    def run_all(named: list[Job], minutes: float, longest: float, workers: int) -> None:
        """A job whose script is a file of tests is run by pytest."""
        deadline = time.monotonic() + 60 * minutes
        for name, words in named:
            if (seconds := min(60 * minutes * longest, deadline - time.monotonic())) < 5:
                record(name, {"not_run": "no time was left"})
            elif words[0].endswith(".py"):
                record(name, run_tests(words[0], workers, seconds))
            else:
                record(name, run_job(words, shared, seconds))

    run_all([("tests", ["test_gpu.py"]), *jobs(args.toy)], args.minutes, LONGEST_JOB, 0 if args.toy else 4)
    if args.toy or find_spec("vllm") is None:
        record("vllm", {"not_run": "it needs a GPU, and pip install '.[vllm]'"})
    else:
        run_all([("vllm/tests", ["engines/test_vllm.py"]), *vllm_jobs()], args.vllm_minutes, 2 * LONGEST_JOB, 0)
    print(f"The report is {args.output}")
    return int(any("error" in result for result in report.values() if isinstance(result, dict)))


if __name__ == "__main__":
    sys.exit(main())
