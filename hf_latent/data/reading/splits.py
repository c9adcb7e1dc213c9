"""The `split` argument: its syntax, as in `datasets`, and which local files a split's name means."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from .columns import listing
from .files import SUFFIXES, suffix_of
from .records import Notes

PART = re.compile(r"(?P<name>[\w.-]+)(?:\[(?P<start>-?\d[\d_]*%?)?:(?P<stop>-?\d[\d_]*%?)?\])?")
SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
    **dict.fromkeys(("eval", "evaluation"), "eval"),
}
NOT_DATA = re.compile(r"(readme|license|requirements|dataset_infos?|dataset_dict|state)\.", re.IGNORECASE)


@dataclass(frozen=True)
class Part:
    """One term of a split such as "train[:10%]+test". A name of None means the default split."""

    name: str | None
    start: str | None = None
    stop: str | None = None

    @property
    def needs_size(self) -> bool:
        return any(bound.startswith("-") or bound.endswith("%") for bound in (self.start, self.stop) if bound)

    def bounds(self, size: int) -> tuple[int, int]:
        start, stop = (
            None if not bound else round(int(bound[:-1]) * size / 100) if bound.endswith("%") else int(bound)
            for bound in (self.start, self.stop)
        )
        start, stop, _ = slice(start, stop).indices(size)
        return start, max(start, stop)


def parse_split(split: str | None) -> list[Part]:
    if split is None:
        return [Part(None)]
    parts = []
    for term in str(split).split("+"):
        match = PART.fullmatch(term.replace(" ", ""))
        bounds = [bound for bound in (match["start"], match["stop"]) if bound] if match else []
        if not match or any(bound.endswith("%") and abs(int(bound[:-1])) > 100 for bound in bounds):
            raise ValueError(f"split is {split!r}; write it like 'train', 'train[:100]', 'test[:10%]' or 'train+test'")
        parts.append(Part(**match.groupdict()))
    return parts


def _stem(name: str) -> str:
    return Path(name.lower().removesuffix(".gz")).stem


def _splits_in(name: str) -> set[str]:
    return {SPLIT_WORDS[word] for word in re.findall(r"[a-z]+", name.lower()) if word in SPLIT_WORDS}


def is_saved_dataset(path: Path) -> bool:
    return (path / "state.json").is_file() and (path / "dataset_info.json").is_file()


def files_of(path: Path, parts: list[Part], notes: Notes) -> list[list[Path]]:
    """The files of each part, in reading order."""
    if path.is_dir() and not is_saved_dataset(path):
        sources = _sources(path)
        return [
            [file for source in _pick(path, sources, part.name, notes) for file in _files(source)] for part in parts
        ]
    names = {part.name.lower() for part in parts if part.name}
    for name in names:
        if name not in ("train", _stem(path.name)) and SPLIT_WORDS.get(name) not in _splits_in(path.name):
            raise ValueError(f"{path.name} is one split and has no {name!r}; leave split out, or slice it: 'train[:9]'")
    if len(names) > 1:
        raise ValueError(f"{path.name} is one split, so {listing(sorted(names))} are the same rows; give its folder")
    return [_files(path) for _ in parts]


def _files(source: Path) -> list[Path]:
    if not source.is_dir():
        return [source]
    # A saved Dataset's folder also collects the caches of `map`, so only its listed shards are its rows.
    try:
        return [source / shard["filename"] for shard in json.loads((source / "state.json").read_bytes())["_data_files"]]
    except (ValueError, KeyError, TypeError):
        raise ValueError(f"{source / 'state.json'} does not list the Dataset's files; save the Dataset again") from None


def _sources(folder: Path) -> list[Path]:
    """Data files and saved Datasets under a folder, with shard 2 before shard 10."""
    found: list[Path] = []
    for path in sorted(folder.iterdir(), key=lambda path: re.sub(r"\d+", lambda n: n[0].zfill(20), path.name)):
        if path.name.startswith((".", "__")):
            continue
        if path.is_dir():
            found += [path] if is_saved_dataset(path) else _sources(path)
        elif suffix_of(path) in SUFFIXES and not NOT_DATA.match(path.name):
            found.append(path)
    return found


def _pick(folder: Path, sources: list[Path], name: str | None, notes: Notes) -> list[Path]:
    if not sources:
        raise FileNotFoundError(f"{folder} holds no data files; it needs one of {', '.join(SUFFIXES)}")
    names = {source: source.relative_to(folder).as_posix() for source in sources}
    labels = {source: _splits_in(names[source]) for source in sources}
    present = set().union(*labels.values())
    wanted = name.lower() if name else min(present) if len(present) == 1 and all(labels.values()) else "train"
    chosen = [
        source
        for source in sources
        if labels[source] == {SPLIT_WORDS.get(wanted)}
        or any(re.fullmatch(rf"{re.escape(wanted)}(-\d+-of-\d+)?", _stem(part)) for part in names[source].split("/"))
    ]
    if not present and not chosen and wanted == "train":
        chosen = sources
        if len(sources) > 1 and len({(source.parent, suffix_of(source)) for source in sources}) == 1:
            notes.add(str(folder), f"no file is named for a split, so {listing(names.values())} are read as one")
            return sources
    if not chosen:
        raise ValueError(f"{folder} has no split {wanted!r} among {listing(names.values())}; give a split or a file")
    # Shards differ only in their numbers. Anything else may be the same rows twice, as with GSM8K's Socratic files.
    if len({re.sub(r"\d+(-of-\d+(-[0-9a-f]+)?)?", "", names[source]) for source in chosen}) > 1:
        raise ValueError(
            f"{listing(names[source] for source in chosen)} in {folder} could each be the split {wanted!r}; "
            "give one file, choose a subfolder with config, or number the files as shards"
        )
    for source in sources:
        if source not in chosen and len(labels[source]) != 1 and wanted == "train":
            notes.add(names[source], "not read, as its name gives no one split")
    return chosen
