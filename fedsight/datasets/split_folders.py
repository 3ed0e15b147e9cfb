"""Telling the folders of splits from those of sites and classes."""

from fedsight.datasets.files import Folder, name_of
from fedsight.datasets.names import Split, split_named, split_within
from fedsight.errors import InputError, listed


def split_level(folders: list[Folder], may_be_classes: bool) -> dict[Folder, Split]:
    """Return the split of each folder, or nothing if they are sites or classes."""
    if not any(split_named(f.path.name) or split_within(f.path.name) for f in folders):
        return {}
    filled = [folder for folder in folders if any(below.images for below in folder.walk())]
    splits = _named_as_splits(filled)
    others = [folder for folder in filled if folder not in splits]
    if len(splits) == 1:
        ((folder, split),) = splits.items()
        has_own_images = bool(folder.images)
        if not others and not has_own_images:
            return splits
        # Beside other classes, or with images of its own, a "train" is a vehicle.
        if split == "train" or (may_be_classes and has_own_images):
            return {}
        raise InputError(
            f'{folder.path} is named as a split, but there is no "train" beside it, so it would be '
            'trained on. Move the other images into "train" folders. If it is a class, use '
            "--layout classes; if a site, rename it."
        )
    if splits and (others or len(set(splits.values())) < len(splits)):
        stray = f'"{name_of(others[0].path)}" beside ' if others else ""
        names = listed(name_of(folder.path) for folder in splits)
        raise InputError(
            f"{filled[0].path.parent} holds {stray}the split folders {names}. "
            "Keep one folder for each split there, as in <site>/train and <site>/test, and "
            "nothing else. If they are all classes, list the images in a manifest."
        )
    return splits


def _named_as_splits(folders: list[Folder]) -> dict[Folder, Split]:
    """Find "train" and "test", or folders such as seg_train and seg_test."""
    exact = {folder: split for folder in folders if (split := split_named(folder.path.name))}
    if len(exact) > 1:
        return exact
    by_rest: dict[str, dict[Folder, Split]] = {}
    for folder in folders:
        if found := split_within(folder.path.name):
            by_rest.setdefault(found[1], {})[folder] = found[0]
    return next((same for same in by_rest.values() if len(set(same.values())) > 1), exact)
