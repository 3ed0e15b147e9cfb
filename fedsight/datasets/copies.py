"""Finding the copies of one picture, resized or saved again too, and making them one group."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from fedsight.core.errors import InputError
from fedsight.core.names import identity
from fedsight.datasets.catalogue import Catalogue, ImageSet, Indices
from fedsight.datasets.images.decoding import content_digest
from fedsight.datasets.images.inspection import Look, inspect_images

# Of a hash's 256 bits. Copies rarely differ in over 20, and different lesions in 40 or more.
_MOST_BITS_APART = 32
# Root mean squares, in levels of 255. The hash is blind to colour and brightness.
_MOST_COLOUR_APART = 20
# Different pictures of so few pixels can have close hashes, so their greys must agree too.
_SMALL_AREA, _MOST_GREY_APART = 64 * 64, 1.5
_GREY = np.array([0.299, 0.587, 0.114], np.float32)
_NEIGHBOURS = 4
_LOOK_ALIKES = 5
# A draw depends only on the remainder of a group's number, after division by this.
DRAWN_NUMBERS = 2**48


def with_copies_joined(catalogue: Catalogue) -> Catalogue:
    """Join the groups that share a picture, and number each group by its name or its content.

    So a group has the same number whatever its files are called, and whichever others there are.
    """
    images, looks = catalogue.images, _looks(catalogue.images.paths)
    # A joined group is numbered as its first member in this order, which a smaller copy is not.
    named = _numbers_of_names(catalogue)
    ranks = [
        (0, 0, named[path] % DRAWN_NUMBERS, named[path])
        if path in named
        else (1, -look.area, 0, _number(look.content))
        for path, look in zip(images.paths, looks, strict=True)
    ]
    own = np.array([number for *_, number in ranks], np.int64)
    sets = _connected(own, looks)
    leaders: dict[int, int] = {}
    for position in sorted(range(len(own)), key=ranks.__getitem__):
        leaders.setdefault(sets[position], own[position])
    joined = np.array([leaders[each] for each in sets], np.int64)

    position_of = {path: position for position, path in enumerate(images.paths)}

    def positions(some: ImageSet) -> Indices:
        return np.array([position_of[path] for path in some.paths], np.int64)

    strata = images.strata
    by_site = map(positions, catalogue.sites.values() or [images])
    crowds = np.concatenate([_crowds(joined[p], own[p], strata[p]) for p in by_site])
    groups, notes = np.where(np.isin(joined, crowds), own, joined), catalogue.notes
    if len(crowds):
        notes += (
            "Most images of a class look the same, so they are not taken for copies. If they show "
            "one patient or scene, name their groups, or the score will be inflated.",
        )
    regrouped = catalogue.changed(lambda some: replace(some, groups=groups[positions(some)]))
    return replace(regrouped, notes=notes)


def are_copies(paths: Sequence[Path], others: Sequence[Path]) -> NDArray[np.bool_]:
    """Mark the files that show the same picture as any of the others."""
    looks = _looks([*paths, *others])
    sets = _connected(np.array([_number(look.pixels) for look in looks], np.int64), looks)
    return np.isin(sets[: len(paths)], sets[len(paths) :])


def _numbers_of_names(catalogue: Catalogue) -> dict[Path, int]:
    """Return numbers by which "lyon/7" in a simulation draws as "7" does at the partner lyon."""
    numbers = {}
    for place, (site, images) in enumerate((catalogue.sites or {"": catalogue.images}).items(), 1):
        for path in images.paths:
            if name := catalogue.group_names.get(path):
                own = name.removeprefix(f"{site}/")
                number = _number(identity(own).encode(errors="surrogatepass"))
                numbers[path] = number + (own != name) * place * DRAWN_NUMBERS
    return numbers


def _looks(paths: Sequence[Path]) -> list[Look]:
    found = dict(inspect_images(paths))
    return [look if isinstance(look := found[path], Look) else _unseen(path) for path in paths]


def _unseen(path: Path) -> Look:
    """Stand in for a file that cannot be decoded, until all such files are refused together."""
    try:
        content = content_digest(path)
    except InputError:
        content = bytes(path)
    return Look(content, content, 0, b"", b"")


def _number(key: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(key, digest_size=6).digest())


def _close(looks: Sequence[Look]) -> Iterator[Indices]:
    """Yield (2, n) pairs of positions of near copies.

    The hashes are sorted from each of their bytes on, and only neighbours are compared. Close ones
    are almost surely neighbours in some order, and the cost is n log n however alike they all are.
    """
    hashed = [position for position, look in enumerate(looks) if look.perceptual_hash]
    if not hashed:
        return
    hashed.sort(key=lambda position: looks[position].pixels)  # The files' order breaks no tie.
    positions, kept = np.array(hashed), [looks[position] for position in hashed]
    hashes = np.frombuffer(b"".join(look.perceptual_hash for look in kept), np.uint8)
    hashes = hashes.reshape(len(kept), -1)
    colours = np.frombuffer(b"".join(look.colours for look in kept), np.uint8)
    colours = colours.reshape(len(kept), -1, 3)
    is_small = np.array([look.area <= _SMALL_AREA for look in kept])
    for start in range(hashes.shape[1]):
        order = np.argsort(np.roll(hashes, -start, axis=1).view(">u8")[:, 0], kind="stable")
        words = hashes[order].view(np.uint64)
        for step in range(1, _NEIGHBOURS + 1):
            bits_apart = np.bitwise_count(words[step:] ^ words[:-step]).sum(axis=1)
            at = np.flatnonzero(bits_apart <= _MOST_BITS_APART)
            pairs = np.stack([order[at], order[at + step]])
            apart = colours[pairs[0]].astype(np.float32) - colours[pairs[1]]
            same_colours = np.square(apart).mean(axis=(1, 2)) <= _MOST_COLOUR_APART**2
            same_greys = np.square(apart @ _GREY).mean(axis=1) <= _MOST_GREY_APART**2
            yield positions[pairs[:, same_colours & (same_greys | ~is_small[pairs].all(axis=0))]]


def _connected(numbers: Indices, looks: Sequence[Look]) -> Indices:
    """Return a label for each image, which is shared along equal numbers and close looks."""
    count = len(numbers)
    _, firsts, which = np.unique(numbers, return_index=True, return_inverse=True)
    first, second = np.hstack([np.stack([np.arange(count), firsts[which]]), *_close(looks)])
    links = coo_array((np.ones(len(first), bool), (first, second)), shape=(count, count))
    sets: Indices = connected_components(links, directed=False)[1]
    return sets


def _crowds(joined: Indices, own: Indices, labels: Indices) -> Indices:
    """Return the joined groups of a site that hold most of a class, and leave it no split."""
    members = np.unique(np.column_stack([joined, labels, own]), axis=0)
    sets, sizes = np.unique(members[:, :2], axis=0, return_counts=True)
    is_most = 2 * sizes > np.bincount(members[:, 1])[sets[:, 1]]
    crowds: Indices = sets[is_most & (sizes >= _LOOK_ALIKES), 0]
    return crowds
