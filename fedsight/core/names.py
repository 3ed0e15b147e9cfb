"""Comparing the names of classes, sites, groups and splits, which people spell in many ways."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Literal

Split = Literal["train", "validation", "test"]

_SPLIT_PATTERNS: dict[Split, str] = {
    "train": "train(ing)?",
    "validation": "val(id(ation)?)?|crossval|eval(uation)?",
    "test": "test(ing)?",
}
# Marks that text picks up when it is pasted: soft hyphens, zero-width spaces, writing directions.
_INVISIBLE = re.compile("[\u00ad\u200b\u200e\u200f\u202a-\u202e\u2060\ufeff]")
# How a spreadsheet or pandas may write a whole number. Three zeros may be a thousand.
_WHOLE_NUMBER = re.compile(r"(-?\d+)[.,](?:00?|0{4,})")


def composed(text: str) -> str:
    """Return text with its accents composed, as macOS does not store them."""
    return unicodedata.normalize("NFC", text)


def visible(text: str) -> str:
    """Return text without outer spaces and invisible marks."""
    return (text if text.isascii() else _INVISIBLE.sub("", text)).strip()


def identity(name: str) -> str:
    """Return what the spellings of one name share.

    They may differ in case, in spacing, in the encoding of accents, and as 7 does from 7.0.
    """
    plain = " ".join(composed(visible(name)).split()).casefold()
    return number[1] if (number := _WHOLE_NUMBER.fullmatch(plain)) else plain


def usual_spellings(names: Iterable[str]) -> dict[str, str]:
    """Map each spelling to the most common one of the same identity, without outer spaces."""
    counts = Counter(names)
    tidied: Counter[str] = Counter()
    for name, count in counts.items():
        tidied[composed(name).strip()] += count
    usual: dict[str, str] = {}
    for spelling, _ in tidied.most_common():
        usual.setdefault(identity(spelling), spelling)
    return {name: usual[identity(name)] for name in counts}


def spelled_as(name: str, known: Collection[str]) -> str:
    """Return a name as it is spelled among the known ones, or as it is if it is not there."""
    same = (other for other in known if identity(other) == identity(name))
    return composed(name) if composed(name) in known else next(same, composed(name))


def split_named(name: str) -> Split | None:
    """Return the split that a name such as "Training set" or WILDS's "id_val" stands for."""
    for split, pattern in _SPLIT_PATTERNS.items():
        if re.fullmatch(f"((id|ood)[ _-])?({pattern})([ _-]?(set|data|images))?", identity(name)):
            return split
    return None


def split_within(name: str) -> tuple[Split, str] | None:
    """Return the split that is one word of a name such as "seg_train", and the other words."""
    words = re.findall(r"[^\W\d_]+|\d+", identity(name))
    for position, word in enumerate(words):
        if split := split_named(word):
            # The number of train2017 or test1 tells no two sets of splits apart.
            rest = words[:position] + words[position + 1 :]
            return split, " ".join(other for other in rest if not other.isdigit())
    return None
