"""Where a model goes wrong: the accuracy of each field of JSON answers, or which labels it confuses.

These hold users' text, so they go into the reports of `eval` and `compare`, and never into a checkpoint.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from .formulas import value_of
from .scorers import has_label, read_json

# Numbers are labels only where they are few, as in a rating. So many also fit a table's columns.
FEW_LABELS, MOST_LABELS, LONGEST_LABEL = 12, 100, 60
OTHER, SHOWN_CONFUSIONS, MOST_FIELDS = "(anything else)", 3, 50


class Table(NamedTuple):
    title: str
    columns: list[str]
    rows: list[list[str]]


def break_down(answers: Sequence[str], references: Sequence[str], scores: Sequence[float]) -> dict[str, Any]:
    """`fields`, each with its `rows` and `accuracy`; or `confusion`, each label's counts of answers; or neither."""
    if fields := _fields(answers, references):
        return {"fields": fields}
    labels = sorted(set(references))
    most = FEW_LABELS if any(value_of(label) is not None for label in labels) else MOST_LABELS
    if not 2 <= len(labels) <= min(most, len(references) / 2) or max(map(len, labels)) > LONGEST_LABEL:
        return {}
    named = {answer: answer for answer in labels}
    for answer in set(answers) - named.keys():
        named[answer] = next((label for label in labels if has_label(answer, label)), OTHER)
    confusion: dict[str, Counter[str]] = {label: Counter() for label in labels}
    for answer, reference, score in zip(answers, references, scores, strict=True):
        # The scorer alone says what is right.
        confusion[reference][reference if score == 1 else OTHER if named[answer] == reference else named[answer]] += 1
    return {"confusion": {label: dict(counts.most_common()) for label, counts in confusion.items()}}


def _fields(answers: Sequence[str], references: Sequence[str]) -> dict[str, dict[str, float]]:
    """Over the rows whose reference has the field. It is wrong where it is missing, or the answer is no JSON."""
    right = defaultdict(list)
    for answer, reference in zip(answers, references, strict=True):
        given = dict(_leaves(read_json(answer)))
        for path, value in _leaves(read_json(reference)):
            right[path].append(path in given and given[path] == value)
    return {".".join(path): {"rows": len(found), "accuracy": fmean(found)} for path, found in right.items()}


def _leaves(value: object, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], object]]:
    if isinstance(value, dict) and value:
        for key, inner in value.items():
            yield from _leaves(inner, (*path, key))
    elif path:
        yield path, value


def breakdown_tables(models: Mapping[str, Mapping[str, Any]]) -> list[Table]:
    """For results on the same rows, by their model's name, which may each hold what `break_down` gives."""
    first = next(iter(models.values()))
    if "fields" not in first:
        return [_confusion(name, found["confusion"]) for name, found in models.items() if "confusion" in found]
    paths = sorted(first["fields"], key=lambda path: -first["fields"][path]["rows"])[:MOST_FIELDS]
    rows = [
        [
            path,
            f"{first['fields'][path]['rows']:,}",
            *(f"{one['fields'][path]['accuracy']:.1%}" for one in models.values()),
        ]
        for path in paths
    ]
    return [Table("The accuracy of each field", ["field", "rows", *models], rows)]


def _confusion(name: str, confusion: Mapping[str, Mapping[str, int]]) -> Table:
    title = f"Each label, and what was answered: {name}"
    if len(confusion) <= FEW_LABELS:
        columns = [*confusion, OTHER]
        rows = [[label, *(str(counts.get(other, 0)) for other in columns)] for label, counts in confusion.items()]
        return Table(title, ["label", *columns], rows)
    rows = [
        [label, str(sum(counts.values())), ", ".join(f"{k} ({n})" for k, n in list(counts.items())[:SHOWN_CONFUSIONS])]
        for label, counts in confusion.items()
    ]
    return Table(title, ["label", "rows", "commonest answers"], rows)
