"""Warnings about names of classes, sites and groups that are nearly the same."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice

import numpy as np
from rapidfuzz import fuzz, process

from fedsight.core.errors import listed
from fedsight.core.names import composed, identity, usual_spellings

# In percent. "benign" and "bengin" reach it. "horse" and "house" do not.
_ALIKE = 82
_BLOCK = 1000
_MOST_MATCHES = 3
_MOST_NAMED = 3
# What tells "grade 1" from "grade 2", "type A" from "type B", and "HER2+" from "HER2-".
_MARK = re.compile(r"\d+(?:\.\d+)?|(?<= )(?:[a-z]|[ivx]+[a-c]?)$|[+<>]|^-|-$")
_NEGATION = re.compile("a|ab|in|no|non|not|pre|un")
_TOKEN = re.compile(r"\d+|[^\W\d_]|[+<>]|^-|-$")


def look_alikes(classes: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yield the pairs of class names that may be meant as one, as after a slip in typing."""
    by_marks: dict[tuple[float | str, ...], list[tuple[str, str]]] = {}
    for name in classes:
        plain = unicodedata.normalize("NFKD", identity(name))
        marks = tuple(float(m) if m[0].isdecimal() else m for m in _MARK.findall(plain))
        by_marks.setdefault(marks, []).append((name, "".join(filter(str.isalpha, plain))))
    for rivals in by_marks.values():
        names, letters = zip(*rivals, strict=True)
        for earlier, later in _close_pairs(letters):
            if not _are_opposites(letters[earlier], letters[later]):
                yield names[earlier], names[later]


def _close_pairs(words: Sequence[str]) -> Iterator[tuple[int, int]]:
    """Yield the positions of a few earlier words that are close to each word, and its own."""
    for start in range(0, len(words), _BLOCK):
        block, before = words[start : start + _BLOCK], words[: start + _BLOCK]
        scores = process.cdist(
            block, before, scorer=fuzz.ratio, score_cutoff=_ALIKE, dtype=np.uint8
        )
        for later, row in enumerate(scores, start):
            for earlier in np.flatnonzero(row[:later])[:_MOST_MATCHES].tolist():
                yield earlier, later


def spelling_notes(names: Iterable[str], kind: str) -> Iterator[str]:
    """Yield a warning of the sites or groups that are merged, and of those that nearly are."""
    spellings = usual_spellings(names)
    yield from merged_spellings(spellings, kind)
    first: dict[tuple[str, ...], str] = {}
    pairs = (
        (other, name)
        for name in dict.fromkeys(spellings.values())
        if name and (other := first.setdefault(_letters_and_numbers(name), name)) != name
    )
    yield from kept_apart(pairs, kind)


def merged_spellings(spellings: dict[str, str], kind: str) -> Iterator[str]:
    """Yield a warning if any name is read as another. `spellings` maps each to the usual one."""
    if merged := [
        f"{_quote(name)} as {_quote(usual)}"
        for name, usual in spellings.items()
        if composed(name) != usual
    ]:
        yield (
            f"Different spellings are read as one {kind}: {listed(merged, _MOST_NAMED)}. "
            "If they are not the same, give them clearly different names."
        )


def kept_apart(pairs: Iterable[tuple[str, str]], kind: str) -> Iterator[str]:
    """Yield a warning if there are any pairs of names that look alike. It reads only a few."""
    shown = [f"{_quote(a)} and {_quote(b)}" for a, b in islice(pairs, _MOST_NAMED + 1)]
    if shown:
        more = ["and more"] if len(shown) > _MOST_NAMED else []
        yield (
            f"Some {kind} names look alike, and are kept apart: "
            f"{'; '.join(chain(shown[:_MOST_NAMED], more))}. "
            f"If a pair is one {kind}, spell it in one way."
        )


def _are_opposites(first: str, second: str) -> bool:
    """Tell whether two names differ as "normal" and "abnormal" do."""
    short, long = sorted((first, second), key=len)
    return long.endswith(short) and bool(_NEGATION.fullmatch(long.removesuffix(short)))


def _letters_and_numbers(name: str) -> tuple[str, ...]:
    """Return what "P-007" shares with "p7", and "Besançon" with "Besancon"."""
    tokens = _TOKEN.findall(unicodedata.normalize("NFKD", identity(name)))
    return tuple(token.lstrip("0") for token in tokens)


def _quote(name: str) -> str:
    """Quote a name so that a no-break space or an invisible mark shows."""
    return '"' + "".join(c if c.isprintable() else ascii(c)[1:-1] for c in name) + '"'
