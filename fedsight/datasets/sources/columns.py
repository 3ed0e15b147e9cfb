"""Which column of a table says what.

A column gets a role from a setting that names it, or else from a title that is recognised. A title
that merely suggests a role is never taken. It draws a warning, which names the setting. A column
that may name patients is a reason to stop, since they would land on both sides of the split.
"""

import difflib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from fedsight.config.groups import NO_COLUMN
from fedsight.core.errors import InputError, did_you_mean, listed
from fedsight.core.names import identity, split_named, visible
from fedsight.datasets.source import ROLES, Source
from fedsight.datasets.sources.patients import has_digit, look_like_ids, mostly
from fedsight.datasets.sources.subgroups import SubgroupError, identifiers
from fedsight.evaluation.subgroups import number_in

# A column may have its role's own name, and failing that one of these.
OTHER_TITLES = {
    "path": (
        *("file", "filename", "filepath"),
        *("image", "image_path", "image_file", "image_name", "image_id", "img_path"),
    ),
    "label": ("labels", "class", "class_name", "category", "diagnosis", "fine_label", "character"),
    "site": ("site_id", "site_name", "domain", "hospital", "centre", "center", "writer_id"),
    "split": ("subset",),
    "group": ("group_id", "patient", "patient_id", "subject", "subject_id", "seq_id"),
}
# A manifest without a group column may have one of these. A patient holds lesions, and so on.
LIKELY_GROUPS = (
    *("patient_no", "patient_number", "patient_name", "subject_no", "participant_id", "mrn"),
    *("case_id", "lesion_id", "burst", "burst_id"),
)
REQUIRED_ROLES = ("path", "label")

# Patterns for a title's words, in lower case and with spaces between them.
_PERSON_WORDS = (
    r"pa[tczs]i?ent|subject|participant|person|individual|donor|medical record"
    r"|\b(mrn|pid|nhs|pat|pt|subj)(id|no|nr|uid)?\b|(hospital|unit) (no|number)\b"
)
_SUGGESTIVE_WORDS = {
    "path": r"file|\bpath\b|image|\bimg|photo|picture",
    "label": r"label|class|categor|diagnos|\bdx\b|target|pathology|histology|finding|outcome|truth",
    "site": (
        r"\b(site|lab|clinic|hosp|inst|org)(s|id|name|code)?\b|hospital|institut|cent(re|er|ro)"
        r"|facility|laboratory|organi[sz]ation|domain|klinik|hôpital"
    ),
    "split": (
        r"split|subset|partition|\b(k?fold|(is)?(train(ing)?|test|val|valid(ation)?|hold ?out))\b"
    ),
    "group": (
        rf"{_PERSON_WORDS}|accession|\b(case|study|exam|record|chart)(id|no|nr|uid)?\b|encounter"
        r"|group|lesion|series|visit|slide|specimen|burst|video|studyinstance|^u?id$"
    ),
}
# "Patient age" and "biopsy site" describe a patient or a lesion, and do not say which it is.
_DESCRIPTIVE_WORDS = re.compile(
    r"\b(age|sex|gender|date|time|weight|height|size|type|shape|position|description|notes?|result"
    r"|count|blood|anatom\w*|body|biopsy|tumou?r|[xy]|width|year|race|ethnicity|status|history"
    r"|loca[lt]\w*|orientation|view|camera|scanner|modality|bytes|icd)\b"
    r"(?!.*\b(id|no|nr|number)$)|^(sha|md|hash|checksum)$"
)
_NAME_WORDS = r"(first|last|family|full|sur)? ?name|u?id"
_CONSEQUENCES = {
    "site": "its values are not taken for sites",
    "split": "the images are split at random",
    "group": "images that share a value in it may be split between training and test",
}

# Returns the cells of the column at a position.
Values = Callable[[int], Sequence[str]]

_CLOSE = 0.8
_MOST_SPELLINGS = 100
_MOST_TITLES_SHOWN = 60
_LONGEST_TITLE_SHOWN = 60


class AmbiguousGroupError(InputError):
    """A column that is not the group may name patients."""


@dataclass(frozen=True)
class Columns:
    """Each role's position, sentences that say so, and warnings about the other columns.

    Whoever splits the images must raise `doubt`, unless the patients are known in another way.
    """

    positions: dict[str, int]
    description: tuple[str, ...]
    notes: tuple[str, ...]
    doubt: AmbiguousGroupError | None


@dataclass(frozen=True)
class TableHeader:
    """The titles of a table's columns, and the source whose settings choose among them."""

    titles: Sequence[str]
    source: Source

    @property
    def findings(self) -> list[int]:
        """The positions of the columns that each hold one finding."""
        named = (p for title in self.source.label_columns or () for p in self._named(title))
        return list(dict.fromkeys(named))

    def subgroups(self, values: Values, positions: dict[str, int]) -> list[int]:
        """Return the position of each column of `--subgroups`, given those of the roles."""
        found = []
        for title in self.source.subgroups:
            if len(named := self._named(title)) != 1:
                count = len(named) or "no"
                problem = f'--subgroups names "{title}", and {count} columns have that title.'
                hint = " Rename all but one." if named else did_you_mean(title, self.titles)
                raise SubgroupError(
                    str(self._refusal(problem + hint)),
                    f"{problem} Correct the title there or here, or leave it out.",
                )
            if self._identifies(named[0], values, positions):
                raise identifiers(title, self.source.data, "seems to name files or patients")
            found += named
        return found

    def _identifies(self, position: int, values: Values, positions: dict[str, int]) -> bool:
        if position in (positions["path"], positions.get("group")):
            return True
        if _DESCRIPTIVE_WORDS.search(words := _words(self.titles[position])):
            return False
        if re.search(_PERSON_WORDS, words) or re.fullmatch(_NAME_WORDS, words):
            return True
        # Without groups, five images of one patient would count as five who share a value.
        codes = [cell if number_in(cell) is None else "" for cell in values(position)]
        return "group" not in positions and look_like_ids(codes, values(positions["label"]))

    def candidates(self, role: str) -> list[int]:
        """Return the positions of the columns that have the best claim to a role."""
        if role == "label" and self.source.label_columns:  # The first finding stands for all.
            return self.findings[:1]
        if (named := self.source.columns.get(role)) is not None:
            return [] if named == NO_COLUMN else self._named(named)
        unclaimed = set(range(len(self.titles))).difference(
            self.findings,
            *(self.candidates(other) for other in ROLES if self.source.columns.get(other)),
        )
        for wanted in ([role], OTHER_TITLES[role]):
            if found := [position for position in self._titled(wanted) if position in unclaimed]:
                return found
        return []

    def suggestions(self, role: str) -> list[int]:
        """Return the positions of the columns whose titles look like a role."""
        return [position for position, title in enumerate(self.titles) if _suggests(title, role)]

    def assign(self, roles: Sequence[str] = ROLES) -> dict[str, int]:
        """Return the position of each role that has a column, or refuse the table."""
        for title in self.source.label_columns or () if "label" in roles else ():
            if (count := len(self._named(title))) != 1:
                raise self._refusal(
                    f'{self.source.option("label_columns")} names "{title}", and {count or "no"} '
                    f"columns have that title.{'' if count else did_you_mean(title, self.titles)}"
                )
        found = {role: self.candidates(role) for role in roles}
        lacking = [
            role
            for role in roles
            if not found[role]
            and (role in REQUIRED_ROLES or self.source.columns.get(role) not in (None, NO_COLUMN))
        ]
        if lacking:
            raise self._refusal(" ".join(self._lack(role) for role in lacking))
        for role, positions in found.items():
            if len(positions) > 1:
                raise self._refusal(self._tie(role, positions))
        return {role: positions[0] for role, positions in found.items() if positions}

    def choose(
        self, values: Values, roles: Sequence[str] = ROLES, by_content: bool = True
    ) -> Columns:
        """Give the columns their roles, and look at those that are left.

        With `by_content`, a split that the titles alone do not show is taken too.
        """
        positions = self.assign(roles)
        rest = [
            p for p in range(len(self.titles)) if p not in {*positions.values(), *self.findings}
        ]
        splits = self._holding_splits(values, rest) if by_content and "split" in roles else {}
        if "split" not in positions and list(splits.values()) == [True]:
            (positions["split"],) = splits
        if "group" not in positions and not self.source.columns.get("group"):
            likely = (p for title in LIKELY_GROUPS for p in self._titled([title]) if p in rest)
            # One or two values are a placeholder or a yes and no.
            for position in islice((p for p in likely if len(self._distinct(values, p)) > 2), 1):
                positions["group"] = position

        ignored = [p for p in rest if p not in positions.values()]
        notes = []
        for role in (role for role in roles if role != "group" or self.source.columns.get(role)):
            taken = positions.get(role)
            if rivals := [
                p
                for p in ignored
                if (role == "split" and p in splits) or self._is_rival(role, p, taken, values)
            ]:
                notes.append(self._warning(role, rivals, taken))
        doubt = None
        if not self.source.columns.get("group") and (
            ids := self._patients(values, positions, ignored)
        ):
            doubt = AmbiguousGroupError(
                f"In {self.source.data}, the column {' or '.join(self._quoted(ids[:8]))} may name "
                "patients, whose images must not be split between training and test. Name the "
                f"column of patients with {self._option('group')}, or set that to {NO_COLUMN}."
            )
        return Columns(positions, tuple(self._describe(positions, ignored)), tuple(notes), doubt)

    def _patients(self, values: Values, positions: dict[str, int], ignored: list[int]) -> list[int]:
        """Return the ignored columns that may name patients whom the groups would part."""
        taken = positions.get("group")
        if not ignored or "label" not in positions:
            return []
        files = values(positions["path"]) if "path" in positions else None
        count = len(values(positions["label"]))
        rows = {file: row for row, file in enumerate(files or range(count)) if file != ""}.values()

        def column(position: int) -> list[str]:
            cells = values(position)
            return ["" if cells[row] == self.titles[position] else cells[row] for row in rows]

        groups = [""] * len(rows) if taken is None else column(taken)
        if (
            taken is not None
            and any(groups)
            and re.search(_PERSON_WORDS, _words(self.titles[taken]))
        ):
            return []
        known = [column(positions[role]) for role in ("label", "site") if role in positions]

        def may_be_patients(title: str, cells: list[str]) -> bool:
            if _DESCRIPTIVE_WORDS.search(words := _words(title)) or not _spans(cells, groups):
                return False
            distinct = set(cells) - {""}
            if _suggests(title, "group") and len(distinct) > 2:
                if re.search(_PERSON_WORDS, words) or mostly(map(has_digit, distinct)):
                    return True
            elif any(_suggests(title, role) for role in ("label", "site", "split")):
                return False
            # A column that only repeats the class or the site says nothing of its own.
            return all(_spans(other, cells) for other in known) and look_like_ids(cells, known[0])

        return [p for p in ignored if may_be_patients(self.titles[p], column(p))]

    def _holding_splits(self, values: Values, positions: list[int]) -> dict[int, bool]:
        """Return the columns that name several splits, and whether each names nothing else."""
        found = {}
        for position in () if self.source.columns.get("split") else positions:
            spellings = islice(self._distinct(values, position), _MOST_SPELLINGS)
            if len((splits := set(map(split_named, spellings))) - {None}) > 1:
                found[position] = None not in splits
        return found

    def _is_rival(self, role: str, position: int, taken: int | None, values: Values) -> bool:
        """Tell whether an ignored column may be the one that its owner meant for a role."""
        title, named = self.titles[position], self.source.columns.get(role)
        if role == "label" and self.findings:
            return False
        is_recognised = _bare(title) in map(_bare, (role, *OTHER_TITLES[role]))
        # Masks and thumbnails have columns of files too, and a wrong path does not go unnoticed.
        is_alike = is_recognised or (role != "path" and _suggests(title, role))
        if named == NO_COLUMN or not is_alike or len(self._distinct(values, position)) < 2:
            return False
        if role == "group" and taken is not None:
            # Series within a patient do no harm, but a patient with several cases does.
            return _spans(values(position), values(taken))
        return not named

    def _distinct(self, values: Values, position: int) -> set[str]:
        return set(values(position)) - {"", self.titles[position]}

    def _option(self, role: str) -> str:
        return self.source.option(f"{role}_column")

    def _named(self, title: str) -> list[int]:
        exact = [p for p, own in enumerate(self.titles) if own == visible(title)]
        return exact or self._titled([title])

    def _titled(self, titles: Iterable[str]) -> list[int]:
        wanted = set(map(_bare, titles)) - {""}
        return [p for p, title in enumerate(self.titles) if title and _bare(title) in wanted]

    def _quoted(self, positions: Iterable[int]) -> list[str]:
        return [_quote(self.titles[p]) if self.titles[p] else f"column {p + 1}" for p in positions]

    def _list(self, positions: Iterable[int]) -> str:
        return listed(self._quoted(p for p in positions if self.titles[p]), _MOST_TITLES_SHOWN)

    def _describe(self, positions: dict[str, int], ignored: list[int]) -> Iterator[str]:
        taken = {role: f"{self._quoted([p])[0]} as the {role}" for role, p in positions.items()}
        if self.findings:
            taken["label"] = f"{self._list(self.findings)} as findings"
        if subgroups := [p for title in self.source.subgroups for p in self._named(title)]:
            taken["subgroups"] = f"{self._list(subgroups)} for subgroups"
        yield f"Columns taken: {', '.join(taken.values())}."
        yield f"Columns ignored: {self._list(p for p in ignored if p not in subgroups) or 'none'}."

    def _warning(self, role: str, ignored: list[int], taken: int | None) -> str:
        others, option = " or ".join(self._quoted(ignored[:8])), self._option(role)
        if taken is not None:
            risk = f" It is ignored, so {_CONSEQUENCES[role]}." if role == "group" else ""
            return (
                f"{self._quoted([taken])[0]} is taken as the {role}, but the column {others} could "
                f"be it too.{risk} Choose one with {option}."
            )
        return (
            f"The column {others} looks like the {role} but is ignored, so {_CONSEQUENCES[role]}. "
            f"Name it with {option}, or set that to {NO_COLUMN}."
        )

    def _lack(self, role: str) -> str:
        if named := self.source.columns.get(role):
            hint = did_you_mean(named, self.titles)
            return f'There is no column "{named}", which {self._option(role)} names.{hint}'
        likely = " or ".join(self._quoted(self.suggestions(role)[:4]))
        hint = f" It may be {likely}." if likely else ""
        return f"No title is recognised as the {role}.{hint} Name it with {self._option(role)}."

    def _tie(self, role: str, positions: list[int]) -> str:
        titles = list(dict.fromkeys(self._quoted(positions)))
        if len(titles) == 1:
            return f"{len(positions)} columns are called {titles[0]}. Rename all but the {role}."
        return (
            f"Either {' or '.join(titles)} could be the {role}. "
            f"Choose one with {self._option(role)}."
        )

    def _refusal(self, problem: str) -> InputError:
        found = self._list(range(len(self.titles)))
        return InputError(f"Cannot use {self.source.data}. {problem} The columns are {found}.")


def _words(title: str) -> str:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", title)
    return " ".join(re.findall(r"[^\W\d_]+", identity(spaced)))


def _suggests(title: str, role: str) -> bool:
    if re.search(_SUGGESTIVE_WORDS[role], words := _words(title)):
        return role in REQUIRED_ROLES or not _DESCRIPTIVE_WORDS.search(words)
    return bool(difflib.get_close_matches(_bare(title), [role], cutoff=_CLOSE))


def _spans(cells: Sequence[str], groups: Sequence[str]) -> bool:
    """Tell whether rows that share a value are in different groups. A row without one is alone."""
    first: dict[str, str | int] = {}
    pairs = zip(cells, (identity(group) or row for row, group in enumerate(groups)), strict=True)
    return any(first.setdefault(cell, group) != group for cell, group in pairs if cell)


def _quote(title: str) -> str:
    shown = "".join(char if char.isprintable() else " " for char in title[:_LONGEST_TITLE_SHOWN])
    return f'"{shown}…"' if len(title) > _LONGEST_TITLE_SHOWN else f'"{shown}"'


def _bare(title: str) -> str:
    return re.sub(r"[\W_]", "", identity(title))
