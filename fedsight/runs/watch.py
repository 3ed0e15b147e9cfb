"""The data's hash, and a guard against changes to the data while work goes on."""

from contextlib import suppress
from pathlib import Path

from fedsight.config import Settings
from fedsight.core.errors import InputError, listed
from fedsight.datasets.images.decoding import file_state, identify_images
from fedsight.datasets.partition import ready_to_split
from fedsight.runs.data import catalogue_of, federation_of, split_options


class DataWatch:
    """The data as a run found it. The files are read again only when their sizes or times change.

    Make one before the data is hashed, so that no change falls between the two.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._anchors = federation_of(settings).anchors if settings.anchors else ()
        self.catalogue = catalogue = catalogue_of(settings)
        self.sources = (settings.data, *catalogue.parts)
        self.files = (*catalogue.images.paths, *self._anchors)
        self._states = {path: file_state(path) for path in (*self.files, *self._listings())}
        self._anchors_id = identify_images(self._anchors)

    def check(self, data_id: str) -> None:
        """Refuse to go on unless the data still has the hash that the run will store."""
        states = {path: file_state(path) for path in self._states}
        changed = [path for path, state in states.items() if state != self._states[path]]
        if changed and not self._is_the_same(data_id):
            named = [path for path in changed if not path.is_dir()] or changed
            raise InputError(
                f"The data changed during the run: {listed(map(str, named), most=3)}. Put it back "
                "as it was and go on from the same --out, or start a new run."
            )
        self._states = states

    def _is_the_same(self, data_id: str) -> bool:
        with suppress(InputError):  # Such as a file that is gone.
            found = identify_data(self._settings), identify_images(self._anchors)
            return found == (data_id, self._anchors_id)
        return False

    def _listings(self) -> set[Path]:
        """Return what says which images there are: a manifest, folders, or lists beside them."""
        folders = {path.parent for path in self.files}
        above = {parent for folder in folders for parent in (folder, *folder.parents)}
        within = {path for path in above if any(map(path.is_relative_to, self.sources))}
        return within.union(self.sources, *(root.glob("*") for root in self.sources))


def identify_data(settings: Settings) -> str:
    """Return a hash of the images and of all that the data says of them."""
    catalogue, options = catalogue_of(settings), split_options(settings)
    catalogue = ready_to_split(catalogue, options) if options.earlier else catalogue
    return options.draws.identify(catalogue)
