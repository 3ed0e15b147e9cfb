"""The class list of a run at partner sites."""

from collections.abc import Iterator, Mapping, Sequence

from fedsight.datasets.names import identity, usual_spellings
from fedsight.errors import InputError, did_you_mean, listed


def agree_on_classes(
    given: Sequence[str] | None, held: Mapping[str, Sequence[str]], trainers: Sequence[str]
) -> tuple[str, ...]:
    """Return the given list, or else the one that all the training sites have.

    `held` has the classes of each site that names them. Their union is never taken unasked, since
    a misspelt folder would then pass for a class of its own.
    """
    classes = tuple(given) if given else _common_list({s: held[s] for s in trainers if s in held})
    if problems := list(_unlisted(classes, held)):
        raise InputError(" ".join([*problems, "Rename the class there, or list it in --classes."]))
    return classes


def _common_list(held: Mapping[str, Sequence[str]]) -> tuple[str, ...]:
    spellings = usual_spellings(name for names in held.values() for name in names)
    union = tuple(sorted(set(spellings.values()), key=identity))
    if len(union) < 2:
        raise InputError(
            "The training sites name fewer than two classes, and one with differential privacy "
            "names none. Give the class list as --classes."
        )
    for site, names in held.items():
        own = [spellings[name] for name in names]
        for lacking in (name for name in union if name not in own):
            holder = next(s for s in held if identity(lacking) in map(identity, held[s]))
            others = [name for name in own if name not in map(spellings.get, held[holder])]
            raise InputError(
                f'Site "{holder}" has the class "{lacking}", and site "{site}" has only '
                f"{listed(own) or 'classes that it withholds'}.{did_you_mean(lacking, others)} "
                f'Rename a class or, if they may differ, add --classes "{",".join(union)}".'
            )
    return union


def _unlisted(classes: Sequence[str], held: Mapping[str, Sequence[str]]) -> Iterator[str]:
    known = set(map(identity, classes))
    for site, names in held.items():
        for name in names:
            if identity(name) not in known:
                yield (
                    f'Site "{site}" has the class "{name}", which the federation does not list.'
                    f"{did_you_mean(name, classes)}"
                )
