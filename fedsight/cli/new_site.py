"""What `evaluate` and `adapt` share: their flags, and the way from those to a new folder."""

import argparse
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from fedsight.cli.encoder_flags import RUN_ENCODER_HELP, add_encoder_flags
from fedsight.cli.flags import add_data_flags, add_setting_flags
from fedsight.config import Device, Settings
from fedsight.config.common import READING_SETTINGS
from fedsight.config.fields import key_of
from fedsight.site_file import EncoderChoice

if TYPE_CHECKING:
    from fedsight.artifacts.formats import RunResult
    from fedsight.artifacts.writing import RunWriter
    from fedsight.datasets.catalogue import Catalogue
    from fedsight.inference.new_site import NewSite

logger = logging.getLogger(__name__)


def add_shared_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags of the data, of the new folder and of the encoder."""
    parser.add_argument("--overwrite", action="store_true", help="Replace the run in --out.")
    add_data_flags(parser)
    add_setting_flags(parser, {"skip_unreadable"})
    add_encoder_flags(parser, RUN_ENCODER_HELP, required=False)


@dataclass(frozen=True)
class Job:
    """A finished run, and its settings with the new site's data and folder in place of its own."""

    run: Path
    settings: Settings

    @classmethod
    def of(cls, run: Path, flags: Mapping[str, Any]) -> Self:
        """Read the run, and refuse wrong flags before anything slow is done."""
        from fedsight.artifacts.reading import read_result, read_stored_settings
        from fedsight.artifacts.resuming import complete

        classes = read_result(run).classes
        of_its_data = {*map(key_of, READING_SETTINGS), "skip-unreadable", "holdout", "resume"}
        stored = complete(read_stored_settings(run))
        inherited = {key: value for key, value in stored.items() if key not in of_its_data}
        settings = Settings.parse({**inherited, **flags})
        return cls(run, settings.model_copy(update={"classes": tuple(classes)}))

    def has_class_folders(self) -> bool:
        """Tell whether the data is a folder with any of the run's classes directly in it."""
        from fedsight.datasets.images.files import list_folder
        from fedsight.names import identity

        folders = list_folder(self.settings.data)[1] if self.settings.data.is_dir() else []
        classes = set(map(identity, self.settings.classes or ()))
        return any(identity(folder.name) in classes for folder in folders)

    def read_labelled(self) -> "Catalogue":
        """Return the images, labelled by the run's class list."""
        from fedsight.datasets.sources.reading import read_data

        changes = {"layout": "classes"} if self.has_class_folders() else {}
        catalogue = read_data(self.settings.model_copy(update=changes))
        for line in catalogue.columns:
            logger.info("%s", line)
        if skipped := len(catalogue.skipped):
            note = f"Left out as unreadable: {skipped:,} of the images."
            return replace(catalogue, notes=(*catalogue.notes, note))
        return catalogue

    @contextmanager
    def opened(
        self,
        images: Sequence[Path],
        warnings: Sequence[str],
        choice: EncoderChoice | None,
        device: Device,
        site: str | None = None,
    ) -> Iterator[tuple["NewSite", "RunWriter"]]:
        """Reserve the new folder and open every image, and only then load the model."""
        from fedsight.artifacts import layout
        from fedsight.artifacts.ownership import refuse_inputs_in
        from fedsight.artifacts.writing import choose_run_folder, claim
        from fedsight.datasets.checking import require_readable_files

        folder = choose_run_folder(self.settings)
        refuse_inputs_in(folder, [self.run / layout.MODEL, *images])
        with claim(folder, self.settings.overwrite) as writer:
            require_readable_files(images)

            from fedsight.inference.new_site import NewSite
            from fedsight.inference.stored_model import load_stored_model, own_encoder

            model = load_stored_model(self.run, choice, device, site)
            encoder = (choice or own_encoder(self.run, model.card)).label
            yield NewSite(self.run, model, encoder, self.settings, warnings), writer


def show(result: "RunResult", folder: Path) -> None:
    """Print the outcome, and where it is stored."""
    from fedsight.report.terminal import summary_lines

    print(*summary_lines(result), f"Run folder: {folder}", sep="\n")
