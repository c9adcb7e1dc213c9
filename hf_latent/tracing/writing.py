"""Tracing rows a batch at a time into a JSON Lines file, so that a kill loses no row and doubles none.

After each batch, `FILE.progress` is replaced by one that says how many rows are done and how long the file then was.
A resumed run cuts the file back to that length, and goes on from that row.
"""

import hashlib
import json
import os
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from transformers.utils.logging import tqdm

from ..evaluation.scoring import Scorer, is_correct
from .replies import Sampling, Teacher, select

BLOCK = 1 << 20


@dataclass
class Progress:
    """What a run has done. `digest` covers its settings and the rows so far, and `replies` counts each outcome.

    `size` and `checksum` are those of the file.
    """

    digest: str
    rows: int = 0
    traced_rows: int = 0
    size: int = 0
    checksum: int = 0
    is_finished: bool = False
    replies: dict[str, int] = field(default_factory=dict)

    def save(self, path: Path) -> None:
        (scratch := path.with_name(f"{path.name}.new")).write_text(json.dumps(asdict(self)))
        scratch.replace(path)


def write_traces(
    rows: Sequence[Mapping[str, Any]],
    path: str | Path,
    teacher: Teacher,
    sampling: Sampling | None = None,
    batch_size: int = 16,
    scorer: Scorer = is_correct,
) -> Progress:
    """Write, or go on writing, rows of prompt, steps and completion that `train` reads.

    Args:
        rows: Each has a `prompt`, and may have a `completion` to check the teacher's answers against.
        path: A JSON Lines file.
        teacher: A `LocalTeacher` or an `EndpointTeacher`.
        sampling: How it is asked.
        batch_size: Replies that are drawn together. A row's samples are never split over two batches.
        scorer: An answer counts as right, or as the same as another, where this gives 1.

    Returns:
        The `Progress` of the whole run: its `rows`, its `traced_rows`, and what became of its `replies`.
    """
    path, sampling = Path(path), sampling or Sampling()
    if batch_size < 1 or path.suffix != ".jsonl":
        raise ValueError(f"batch_size must be 1 or more, and the output a .jsonl file, not {batch_size} and {path}")
    if sampling.samples < 2 and any(row.get("completion") is None for row in rows):
        raise ValueError("a row has no answer, so its chains need a majority; set samples to 3 or more")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(f"{path}.lock", timeout=0):
            return _write(rows, path, teacher, sampling, max(1, batch_size // sampling.samples), scorer)
    except Timeout:
        raise OSError(f"another run is writing {path}; wait for it, or choose another file") from None


def _write(
    rows: Sequence[Any], path: Path, teacher: Teacher, sampling: Sampling, size: int, scorer: Scorer
) -> Progress:
    record, remaining = path.with_name(f"{path.name}.progress"), iter(rows)
    digest = hashlib.sha256(repr((teacher.name, sampling, getattr(scorer, "__name__", ""))).encode())
    progress = _resumed(path, record) or Progress(digest.hexdigest())
    for row in islice(remaining, progress.rows):
        digest.update(_identity(row))
    if progress.digest != digest.hexdigest():
        raise ValueError(f"{path} was started with other rows or settings; use the same ones, or choose another file")
    progress.is_finished = progress.rows == len(rows)
    progress.save(record)
    tally = Counter(progress.replies)
    with path.open("ab") as file, tqdm(total=len(rows), initial=progress.rows, unit="row", disable=None) as bar:
        file.truncate(progress.size)
        while batch := list(islice(remaining, size)):
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(sampling.seed * 2**32 + progress.rows)
                replies = iter(teacher.reply([row for row in batch for _ in range(sampling.samples)], sampling))
            for row in batch:
                kept = select(
                    list(islice(replies, sampling.samples)), row.get("completion"), sampling.keep, scorer, tally
                )
                file.write(lines := b"".join(_line(row, reply.steps, reply.answer, teacher.name) for reply in kept))
                progress.checksum = zlib.crc32(lines, progress.checksum)
                digest.update(_identity(row))
                progress.traced_rows += bool(kept)
            file.flush()
            os.fsync(file.fileno())
            progress.rows, progress.size = progress.rows + len(batch), path.stat().st_size
            progress.digest, progress.replies = digest.hexdigest(), dict(tally)
            progress.is_finished = progress.rows == len(rows)
            progress.save(record)
            bar.set_postfix(traced=progress.traced_rows, refresh=False)
            bar.update(len(batch))
    return progress


def _resumed(path: Path, record: Path) -> Progress | None:
    if not path.exists():
        return None
    if not record.exists():
        raise FileExistsError(f"{path} exists, and was not written by trace; choose another file")
    progress = Progress(**json.loads(record.read_text()))
    checksum = 0
    with path.open("rb") as file:
        for start in range(0, progress.size, BLOCK):
            checksum = zlib.crc32(file.read(min(BLOCK, progress.size - start)), checksum)
    if checksum != progress.checksum or (progress.is_finished and path.stat().st_size != progress.size):
        raise ValueError(f"{path} has been edited since trace wrote it, so it cannot be continued; choose another file")
    return progress if progress.rows or path.stat().st_size else None


def _identity(row: Mapping[str, Any]) -> bytes:
    return json.dumps([row["prompt"], row.get("completion")]).encode()


def _line(row: Mapping[str, Any], steps: list[str], answer: str, teacher: str) -> bytes:
    reference = row.get("completion")
    traced = {"steps": steps, "completion": answer if reference is None else reference, "written_by": teacher}
    traced["checked_by"] = "majority" if reference is None else "answer"
    return (json.dumps({**row, **traced}, ensure_ascii=False, default=str) + "\n").encode()
