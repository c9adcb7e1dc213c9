"""A data set on the Hub. `datasets` finds its files, but would guess the types in text, so we read those ourselves."""

import io
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import fsspec
import huggingface_hub

from .reading.columns import Options
from .reading.files import ARROW, SUFFIXES, suffix_of
from .reading.records import LiveNotes
from .reading.rows import RowReader
from .reading.splits import Part
from .sources import Labels, from_dataset, from_files, part_records
from .streams import PEEK, stream_rows

TEXT_BUILDERS = ("csv", "json", "text")


@dataclass(frozen=True)
class RemoteFile:
    """As much of a `Path` as the readers of text use."""

    url: str
    token: str | bool | None

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    def open(self, mode: str) -> io.BufferedReader:
        files, path = fsspec.url_to_fs(self.url, token=self.token)
        return io.BufferedReader(files.open(path, mode))


def from_hub(source: str, parts: list[Part], options: Options, streaming: bool, **hub: Any) -> Any:
    """`hub` has the `name` of the config, the `revision` and the `token`."""
    import datasets

    if streaming and any(part.needs_size for part in parts):
        raise ValueError("a stream has no known length, so % and negative slices cannot apply; use 'train[:1000]'")
    with _asking_for(source):
        builder = datasets.load_dataset_builder(_text_snapshot(source, hub["revision"]) or source, **hub)
    if builder.name in TEXT_BUILDERS:
        return _from_text(source, builder, parts, options, streaming, hub["token"])
    if options.encoding is not None:
        raise ValueError(f"encoding is {options.encoding!r}, but {source} has no text files; leave encoding out")
    with _asking_for(source):
        splits = datasets.load_dataset(source, streaming=streaming, **hub)
    pieces = []
    for part in parts:
        piece = splits[name := _split_name(source, part, splits)]
        if part.start or part.stop:
            start, stop = part.bounds(sys.maxsize if streaming else len(piece))
            if start == stop:
                raise ValueError(f"{source}: the slice of {name!r} has no rows; widen it")
            piece = piece.skip(start) if start else piece
            piece = piece.take(stop - start) if part.stop else piece
        pieces.append(piece)
    joined = datasets.concatenate_datasets(pieces) if len(pieces) > 1 else pieces[0]
    return stream_rows(joined, source, options) if streaming else from_dataset(joined, source, options)


@contextmanager
def _asking_for(source: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, RuntimeError) as error:
        kind = next(kind for kind in (FileNotFoundError, OSError, ValueError, RuntimeError) if isinstance(error, kind))
        raise (ValueError if kind is RuntimeError else kind)(
            f"{source} is no local path, and the Hub did not give it ({' '.join(str(error).split())}); "
            "check the name, config, token and connection"
        ) from error


def _text_snapshot(source: str, revision: str | None) -> str | None:
    """Offline, the folder of the text files that an earlier load has fetched. `datasets` has no cache of those."""
    if not huggingface_hub.is_offline_mode():
        return None
    repo = Path(huggingface_hub.constants.HF_HUB_CACHE, f"datasets--{source.replace('/', '--')}")
    folders = [*repo.glob(f"snapshots/{revision or ''}*")]
    folders = [repo / "snapshots" / ref.read_text() for ref in repo.glob(f"refs/{revision or 'main'}")] or folders
    folder = max(folders, key=lambda path: path.stat().st_mtime, default=None)
    suffixes = {suffix for path in (folder.rglob("*") if folder else ()) for suffix in path.suffixes}
    return str(folder) if suffixes & {*SUFFIXES, ".zip"} and not suffixes & {*ARROW} else None


def _split_name(source: str, part: Part, splits: Collection[str]) -> str:
    name = part.name or (next(iter(splits)) if len(splits) == 1 else "train")
    if name not in splits:
        raise ValueError(f"{source} has no split {name!r}; choose from {', '.join(map(str, splits))}")
    return name


def _from_text(source: str, builder: Any, parts: list[Part], options: Options, streaming: bool, token: Any) -> Any:
    import datasets

    urls = {str(split): list(map(str, files)) for split, files in builder.config.data_files.items()}
    names = [_split_name(source, part, urls) for part in parts]
    labels = {name: kind.names for name, kind in (builder.info.features or {}).items() if hasattr(kind, "int2str")}
    if streaming and all(suffix_of(Path(url)) in SUFFIXES for name in names for url in urls[name]):
        # Unless a slice spans them, each file is a shard.
        groups = [
            [urls[name]] if part.start or part.stop else [[url] for url in urls[name]]
            for part, name in zip(parts, names, strict=True)
        ]
        shards = [(part, files) for part, group in zip(parts, groups, strict=True) for files in group]
        arguments = {"shards": shards, "options": options, "labels": labels, "token": token}
        rows = datasets.IterableDataset.from_generator(_lazy_rows, gen_kwargs=arguments)
        return stream_rows(rows, source, Options(needs_completion=options.needs_completion, is_load=False))
    manager = datasets.DownloadManager(download_config=datasets.DownloadConfig(token=token))
    with _asking_for(source):
        fetched = manager.download(urls)
        unpacked = [
            [path if suffix_of(Path(path)) in SUFFIXES else manager.extract(path) for path in fetched[name]]
            for name in names
        ]
    dataset = from_files(
        source, parts, [[*map(Path, manager.iter_files(paths))] for paths in unpacked], options, labels
    )
    return dataset.to_iterable_dataset(num_shards=min(64, len(dataset))) if streaming else dataset


def _lazy_rows(shards: list[tuple[Part, list[str]]], options: Options, labels: Labels, token: Any) -> Iterator[Any]:
    reader = RowReader(options, LiveNotes())
    for part, urls in shards:
        files = [cast(Path, RemoteFile(url, token)) for url in urls]
        for number, (where, record) in enumerate(part_records(part, files, options, labels, reader.notes), 1):
            yield from reader.read(where, record)
            if number == PEEK:
                reader.check_indices(where)
    reader.check_indices("the stream")
