"""The cells of a label column that are not one class: no label, several findings, or free text."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence

from fedsight.core.errors import InputError
from fedsight.core.names import identity
from fedsight.datasets.catalogue import Entry
from fedsight.datasets.source import Source

_MINUS_ONE = {"-1", "\N{MINUS SIGN}1"}
# What R, pandas, spreadsheets, databases and Stata write for no value. "None" may mean no finding.
_MISSING = {"na", "n/a", "n.a.", "<na>", "#n/a", "#na", "nan", "null", "\\n", "."}
# Brackets that do not match hold a range, such as pandas's (0, 10].
_LIST = re.compile(r".+\|.+|\[.+[,;].+\]|\{.+[,;].+\}|\(.+[,;].+\)")
_PUNCTUATION = re.compile(r"\s*(?:[^\w\s.-]+|\band\b)\s*")
_ANY_SEPARATOR = re.compile(r"(?:[\W_]|\band\b)+")
# One "baseball bat" among hundreds of classes is no baseball and a bat.
_SHARE_OF_COMPOUNDS = 0.1
# Labels that hardly ever repeat are more likely ids, measurements or notes than classes.
_FRACTION_OF_NEW_LABELS = 0.9
_NEW_LABELS_WARNED = 20
_NEW_LABELS_REFUSED = 1000


def is_missing(cell: str) -> bool:
    """Tell whether a cell is a usual spelling of a missing value."""
    return identity(cell) in _MISSING


def missing_labels(labels: Iterable[str], source: Source) -> set[str]:
    """Return the labels such as NA, apart from those that the settings name as classes."""
    meant = _named_classes(source)
    return {label for label in set(labels) if is_missing(label) and identity(label) not in meant}


def without_placeholders(entries: list[Entry], source: Source) -> list[Entry]:
    """Empty each label of -1, with which data sets mark what is withheld or uncertain.

    It stays a class if the settings name it, or if the only other class is 1.
    """
    labels = {label: identity(label) for label in {entry.label for entry in entries}}
    placeholders = {label for label, name in labels.items() if name in _MINUS_ONE}
    if not placeholders:
        return entries
    others = set(labels.values()) - _MINUS_ONE - {""}
    is_class = others in ({"1"}, {"+1"}) or bool(_named_classes(source) & _MINUS_ONE)
    is_withheld = {entry.label for entry in entries if entry.split == "test"} <= placeholders
    return [
        entry._replace(label="")
        if entry.label in placeholders and (not is_class or (is_withheld and entry.split == "test"))
        else entry
        for entry in entries
    ]


def require_one_finding(labels: Collection[str], source: Source) -> None:
    """Refuse a label that is written as a list, or that joins other labels."""
    names = {identity(label): label for label in sorted(labels)}

    def joining(separator: re.Pattern[str]) -> list[str]:
        parts = {name: set(separator.split(name)) for name in names if not _is_number(name)}
        return [name for name, own in parts.items() if len(own) > 1 and own <= names.keys()]

    several = [*filter(_LIST.fullmatch, names), *joining(_PUNCTUATION)]
    if len(compounds := joining(_ANY_SEPARATOR)) >= _SHARE_OF_COMPOUNDS * len(names):
        several += compounds
    meant = _named_classes(source)
    for name in (name for name in several if name not in meant):
        raise InputError(
            f'{source.data} has the label "{names[name][:80]}", which names several findings, '
            f"and is read as one class. Set {source.option('label_separator')} to what stands "
            "between them. If it is one class, give it a name with "
            f"{source.option('rename_classes')}."
        )


def label_notes(labels: Sequence[str], source: Source) -> Iterator[str]:
    """Yield a warning if nearly every row has a label of its own, or refuse many such rows."""
    count = len(set(labels))
    if count > max(_FRACTION_OF_NEW_LABELS * len(labels), _NEW_LABELS_WARNED):
        finding = (
            f'has {count:,} labels in {len(labels):,} rows, such as "{labels[0][:80]}", '
            f"so they are hardly classes. Name the column of classes with "
            f"{source.option('label_column')}."
        )
        if count > _NEW_LABELS_REFUSED:
            raise InputError(f"{source.data} {finding}")
        yield f"{source.data.name} {finding}"


def folder_notes(entries: list[Entry]) -> Iterator[str]:
    """Yield a warning if a table labels images otherwise than their class folders do."""
    places = Counter((entry.path.parent.name, entry.label) for entry in entries)
    classes = {identity(label) for _, label in places}
    strays = (n for (at, label), n in places.items() if identity(label) != identity(at) in classes)
    if count := sum(strays):
        yield f"{count:,} images lie in the folder of another class. The sheet's labels are used."


def _is_number(name: str) -> bool:
    return bool(re.fullmatch(r"\d+\.\d+", name))


def _named_classes(source: Source) -> set[str]:
    """Return the labels that the user has called classes, or that a model has."""
    return set(map(identity, [*source.changes, *(source.classes or ())]))
