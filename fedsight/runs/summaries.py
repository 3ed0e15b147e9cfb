"""A site's FedQ summary as a file, which `fedsight summarise` writes and a run keeps."""

from dataclasses import dataclass
from pathlib import Path

import safetensors
import safetensors.numpy

from fedsight.algorithms.fedq.summary import Contribution
from fedsight.core.errors import InputError
from fedsight.runs.migrations import upgrade_summary
from fedsight.runs.reading import find_private

SUFFIX = ".safetensors"
FORMAT_VERSION = 3


@dataclass(frozen=True)
class SiteSummary:
    """What a site sent, with the names of the site and its encoder."""

    site: str
    encoder: str
    contribution: Contribution

    def to_bytes(self) -> bytes:
        """Return the file's content."""
        metadata = {
            "format_version": str(FORMAT_VERSION),
            "site": self.site,
            "encoder": self.encoder,
            "classes": self.contribution.classes_id,
            "anchors": self.contribution.anchors_id,
            "noise_scale": repr(self.contribution.noise_scale),
        }
        return safetensors.numpy.save(self.contribution.arrays, metadata)


def read_summary(path: Path) -> SiteSummary:
    """Read a summary file."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata()
        if int(metadata["format_version"]) <= FORMAT_VERSION:
            arrays = upgrade_summary(safetensors.numpy.load_file(path))
            contribution = Contribution(
                metadata["classes"], metadata["anchors"], arrays, float(metadata["noise_scale"])
            )
            return SiteSummary(metadata["site"], metadata["encoder"], contribution)
    except (OSError, KeyError, TypeError, ValueError, safetensors.SafetensorError):
        cause = "is not a site's summary" if path.exists() else "does not exist"
        raise InputError(f"{path} {cause}. Name a file that `fedsight summarise` wrote.") from None
    raise InputError(f"{path} has a newer format than this fedsight reads. Upgrade fedsight.")


def read_private_summaries(folder: Path) -> dict[str, SiteSummary]:
    """Return the summaries that a run's private folder keeps, by site."""
    private = find_private(folder)
    summaries = map(read_summary, sorted(private.glob(f"[0-9]*{SUFFIX}")) if private else ())
    return {summary.site: summary for summary in summaries}
