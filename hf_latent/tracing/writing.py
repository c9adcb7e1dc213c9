"""Tracing rows a batch at a time into a JSON Lines file, so that a kill loses no row and doubles none.

Before a batch is appended, `FILE.progress` takes its lines. So a resumed run knows what the file may hold, completes
a batch that a kill cut short, and takes anything else for the user's own work.
"""

import hashlib
import json
import logging
import os
import re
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

from ..atomic import replacing
from ..evaluation.scoring import Scorer, is_correct
from .replies import UNANSWERED, Sampling, Teacher, seed_for, select

logger = logging.getLogger(__name__)

BLOCK = 1 << 20
TORN_LINE = re.compile(rb"\{[^\n]*(?<!\})")


@dataclass
class Progress:
    """What a run has done. `digest` covers its settings and the rows so far, and `replies` counts each outcome.

    `size` and `checksum` are those of the file without the `pending` lines. `unanswered` lists the rows that the
    teacher failed on, which the next run asks again.
    """

    digest: str
    rows: int = 0
    traced_rows: int = 0
    size: int = 0
    checksum: int = 0
    is_finished: bool = False
    replies: dict[str, int] = field(default_factory=dict)
    pending: str = ""
    unanswered: list[int] = field(default_factory=list)

    def save(self, path: Path) -> None:
        with replacing(path) as draft:
            draft.write_text(json.dumps(asdict(self)))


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
    _commit(progress, path, record, len(rows))
    todo = [*progress.unanswered, *range(progress.rows, len(rows))]
    with tqdm(total=len(rows), initial=len(rows) - len(todo), unit="row", disable=None) as bar:
        for indices in (todo[start : start + size] for start in range(0, len(todo), size)):
            batch = [rows[index] for index in indices]
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(seed_for(sampling.seed, indices[0]))
                replies = iter(teacher.reply([row for row in batch for _ in range(sampling.samples)], sampling))
            for index, row in zip(indices, batch, strict=True):
                tally = Counter(progress.replies)
                own = list(islice(replies, sampling.samples))
                kept = select(own, row.get("completion"), sampling.keep, scorer, tally)
                if index < progress.rows:
                    progress.unanswered.remove(index)
                else:
                    digest.update(_identity(row))
                    progress.rows, progress.digest = index + 1, digest.hexdigest()
                if not kept and any(reply.fault == UNANSWERED for reply in own):
                    progress.unanswered.append(index)
                    continue
                progress.pending += "".join(_line(row, reply.steps, reply.answer, teacher.name) for reply in kept)
                progress.traced_rows, progress.replies = progress.traced_rows + bool(kept), dict(tally)
            _commit(progress, path, record, len(rows))
            bar.set_postfix(traced=progress.traced_rows, refresh=False)
            bar.update(len(batch))
    if progress.unanswered:
        logger.warning("the teacher failed on %d rows; run the same command to ask again", len(progress.unanswered))
    return progress


def _commit(progress: Progress, path: Path, record: Path, total: int) -> None:
    """Record the pending lines, append what the file lacks of them, and record that."""
    progress.save(record)
    lines = progress.pending.encode()
    with path.open("a+b") as file:
        has_all = file.seek(0, os.SEEK_END) >= progress.size
        file.seek(progress.size)
        if not (has_all and lines.startswith(written := file.read())):
            raise _edited(path)
        file.write(lines[len(written) :])
        file.flush()
        os.fsync(file.fileno())
    progress.size, progress.checksum = progress.size + len(lines), zlib.crc32(lines, progress.checksum)
    progress.pending, progress.is_finished = "", progress.rows == total and not progress.unanswered
    progress.save(record)


def _edited(path: Path) -> ValueError:
    return ValueError(f"{path} has been edited since trace wrote it, so it cannot be continued; choose another file")


def _resumed(path: Path, record: Path) -> Progress | None:
    if not path.exists():
        return None
    if not record.exists():
        raise FileExistsError(f"{path} exists, and was not written by trace; choose another file")
    progress = Progress(**json.loads(record.read_text()))
    checksum = 0
    with path.open("r+b") as file:
        for start in range(0, progress.size, BLOCK):
            checksum = zlib.crc32(file.read(min(BLOCK, progress.size - start)), checksum)
        if checksum != progress.checksum:
            raise _edited(path)
        tail, pending = file.read(), progress.pending.encode()
        if unknown := b"" if pending.startswith(tail) else tail.removeprefix(pending):
            if progress.is_finished or not TORN_LINE.fullmatch(unknown):
                raise _edited(path)
            with (aside := path.with_name(f"{path.name}.torn")).open("ab") as torn:
                torn.write(unknown + b"\n")
            file.truncate(file.tell() - len(unknown))
            logger.warning("%s ended in half a line, which is now in %s", path, aside)
    return progress if progress.rows else None


def _identity(row: Mapping[str, Any]) -> bytes:
    return json.dumps([row["prompt"], row.get("completion")]).encode()


def _line(row: Mapping[str, Any], steps: list[str], answer: str, teacher: str) -> str:
    reference = row.get("completion")
    traced = {"steps": steps, "completion": answer if reference is None else reference, "written_by": teacher}
    traced["checked_by"] = "majority" if reference is None else "answer"
    return json.dumps({**row, **traced}, ensure_ascii=False, default=str) + "\n"
