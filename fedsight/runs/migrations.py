"""All that fedsight knows of the files that its earlier versions stored.

Stored files are never changed. Each function here is called as a file is read, and returns what
today's file would have said. Versions 0.1 and 0.2 both wrote format 1.
"""

import json
import logging
import shlex
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from fedsight.algorithms.adaptation import Typical
from fedsight.algorithms.discriminant import distances, typical_of
from fedsight.algorithms.fedq.anchors import CentredSpace
from fedsight.algorithms.fedq.compression import CompactMoments
from fedsight.algorithms.fedq.readout import OWN_HEAD, LinearReadout, has_classifier
from fedsight.algorithms.fedq.summary import transport_arrays
from fedsight.algorithms.linalg import unpack_symmetric
from fedsight.algorithms.moments import Gaussians, Moments
from fedsight.core.arrays import Arrays, Mask, Matrix
from fedsight.core.names import Split
from fedsight.core.seeds import derive_generator
from fedsight.datasets.catalogue import Catalogue, ImageSet, Indices
from fedsight.datasets.images.decoding import content_digest
from fedsight.datasets.partition import Draws, sample_in_proportion
from fedsight.runs import layout

if TYPE_CHECKING:
    from fedsight.models.encoder import Encoder
    from fedsight.runs.formats import RunResult

logger = logging.getLogger(__name__)

# Settings

# Each setting that a stored run may lack, by its run-config key, with the value that gives what
# such a run did. Write the value as settings.json would hold it.
ADDED_SETTINGS: dict[str, Any] = {
    "step-damping": False,
    "local-steps": 15,
    "split-by": "order",
    "split-from": None,
    "scale-by": "image",
    "frames": 0,
    "whole-image": False,  # Under fedq.
    "secure-aggregation": False,
    "min-class-images": 1,  # Under ga and plain.
    "validation-fraction": 0.15,  # Under fedq.
    **dict.fromkeys(("path-column", "label-column", "site-column", "group-column", "split-column")),
    **dict.fromkeys(("image-root", "encoding", "rename-classes", "drop-classes")),
    **dict.fromkeys(("label-columns", "label-separator", "uncertain-as")),
    **dict.fromkeys(("positive", "specificity", "sensitivity", "keep-sites", "subgroups")),
}


def upgrade_settings(stored: Mapping[str, Any], keys: Container[str]) -> dict[str, Any]:
    """Return stored settings as they are written today. `keys` are those that their method has."""
    settings = {key: value for key, value in ADDED_SETTINGS.items() if key in keys} | dict(stored)
    if "freeze-encoder" in settings:  # This decided where --tune was unset.
        implied = "head" if settings.pop("freeze-encoder") else "full"
        settings["tune"] = settings.get("tune") or implied
    return settings


# JSON documents. Their models in `formats` pass each one through here before they check it.


def upgrade_accuracies(fields: Any) -> Any:
    """Rename `local_only_accuracy`, in a result or in a site's entry. A site's own figure wins."""
    if isinstance(fields, dict) and fields.get("alone_accuracy") is None:
        return fields | {"alone_accuracy": fields.get("local_only_accuracy")}
    return fields


def upgrade_model_info(fields: Any) -> Any:
    """Turn each bare temperature in model.json into a calibration."""
    if not isinstance(fields, dict):
        return fields
    calibrations: dict[str, Any] = {
        f"{whose}calibration": {"temperature": fields[f"{whose}temperature"]}
        for whose in ("", "own_")
        if fields.get(f"{whose}temperature") is not None
    }
    if isinstance(by_encoder := fields.get("temperatures"), dict):
        calibrations["calibrations"] = {key: {"temperature": t} for key, t in by_encoder.items()}
    return calibrations | fields


def upgrade_found(found: dict[str, Any]) -> dict[str, Any]:
    """Rename the keys of `ResumeKey.found`, for which version 0.1 had phrases."""
    keys = {
        "other images, classes or splits": "data",
        "other weights in --model or --weights": "model",
        "other weights in --encoders": "encoders",
        "another learning rate": "learning-rate",
    }
    return {keys.get(key, key): value for key, value in found.items()}


def upgrade_registration(stored: Mapping[str, Any]) -> Mapping[str, Any]:
    """Rename the keys under which a checkpoint keeps a partner site's assignment."""
    if "brief" not in stored:
        return stored
    keys = {"turn": "encoder_index", "parcel_id": "files_id"}
    assignment = {keys.get(key, key): value for key, value in stored["brief"].items()}
    return {"assignment": assignment, "readiness": stored["readiness"]}


def public_cautions(result: "RunResult") -> list[str]:
    """Return a run's cautions for anyone. Format 1 has those that may name patients among them."""
    cautions = result.cautions or []
    texts = [c.text for c in cautions if result.format_version > 1 or c.kind != "data"]
    if withheld := len(cautions) - len(texts):
        texts.append(f"The run's report has warnings about the data ({withheld}).")
    return texts


def figures_ignore_threshold(result: "RunResult") -> bool:
    """Tell whether a run counted the highest scores as its answers, whatever its threshold."""
    return result.format_version == 1


def has_whole_sums(totals: Container[str]) -> bool:
    """Tell whether a checkpoint has all the masked sums. Version 0.2 kept only the classes."""
    return "mass" in totals


def may_lack_checksum(checkpoint_version: int) -> bool:
    """Tell whether a checkpoint is whole without a checksum."""
    return checkpoint_version == 1


# The run folder. Format 1 has no private folder beside it, and no `run_id` to pair the two.

_ENCODER, _STATISTICS, _PRIVATE = "encoder.safetensors", "statistics.safetensors", "private"

# What format 1 has beside model.safetensors, and all that it has in a run folder but today's lacks.
FORMER_MODEL_FILES = (_ENCODER, _STATISTICS)
FORMER_FILES = (*FORMER_MODEL_FILES, layout.ANCHORS, _PRIVATE)


def private_file(folder: Path, name: str) -> Path:
    """Return where a run without a `run_id` has a private file."""
    return folder / name if name == layout.ANCHORS else folder / _PRIVATE / name


def stand_in_for_run_id(folder: Path) -> str:
    """Return what the server and a site both know a run by if it has no `run_id`."""
    return content_digest(folder / layout.MODEL).hex()


def former_checkpoint(folder: Path) -> Path:
    """Return where an unfinished run of format 1 has its checkpoint."""
    return folder / layout.DRAFT / layout.CHECKPOINT


def former_pretrained(folder: Path) -> Path | None:
    """Return the file in which format 1 has the weights that a run started from, if it is there."""
    return next(folder.glob(_ENCODER), None)


def unlisted_files(folder: Path, settings: Mapping[str, Any]) -> list[str]:
    """Work out what a run of version 0.1 wrote, which kept no list."""
    names = [layout.EVALUATION]
    if settings.get("method") == "fedq":
        with suppress(OSError, ValueError, KeyError, TypeError):
            anchors = json.loads((folder / layout.MODEL_INFO).read_bytes())["anchors"]
            names += [f"{layout.ANCHORS}/{name}" for name in anchors]
        summaries = folder.glob(f"{_PRIVATE}/{'[0-9]' * 4}.safetensors")
        names += [path.relative_to(folder).as_posix() for path in summaries]
    else:
        names.append(layout.ROUNDS)
    if settings.get("tensorboard"):
        names.append(f"{layout.TENSORBOARD}/events.out.tfevents.fedsight")
    if settings.get("weights"):
        names.append(_ENCODER)
    return [*names, layout.MODEL, layout.MODEL_INFO, layout.SETTINGS]


def shares_its_anchors(folder: Path) -> bool:
    """Tell whether a FedQ run has its anchors and its sums in the folder that is sent."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        version = json.loads((folder / layout.MODEL_INFO).read_bytes())["format_version"]
        return bool(version == 1)
    return False


def warn_if_unsafe_to_send(folder: Path) -> None:
    """Tell of what format 1 has in the run folder that gives the training images away."""
    if (folder / _STATISTICS).exists():
        logger.warning(
            "Warning: %s tells which images were trained on. Delete it before you send the model. "
            "The answers stay the same, but unfamiliar images are no longer flagged.",
            folder / _STATISTICS,
        )
    elif (folder / layout.ANCHORS).is_dir() and shares_its_anchors(folder):
        logger.warning(
            "Warning: %s holds images in %s/, and sums that may tell which were trained on. For a "
            "folder without them, run `fedsight update %s --out NEW` on the server's copy.",
            *(folder, layout.ANCHORS, shlex.quote(str(folder))),
        )


# Models


def description_in_statistics(
    folder: Path, head: Arrays, limit: float | None
) -> tuple[Typical | None, Callable[[Matrix], Mask] | None]:
    """Return what format 1's statistics tell of the training images, and their test of a far point.

    That test is by the distance from the nearest class, for which the run set its `limit`.
    """
    path = folder / _STATISTICS
    if not path.exists():
        return None, None
    with suppress(OSError, KeyError, ValueError, safetensors.SafetensorError):
        arrays = safetensors.numpy.load_file(path)
        means, held = arrays["means"].astype(np.float64), arrays["held"]
        covariance = unpack_symmetric(arrays["covariance"], means.shape[-1])
        if means.shape == head["head.weight"].shape and np.isfinite(covariance).all():
            classes = Gaussians(means, covariance, held)
            is_far = (lambda points: distances(classes, points) > limit) if limit else None
            return typical_of(head, means, held), is_far
    raise layout.damaged(path)


def key_of_own_findings(files: Mapping[str, bytes]) -> Arrays | None:
    """Return the arrays by which a site filed its own head, if these are a copy of format 1."""
    if _STATISTICS not in files:
        return None
    return {"means": safetensors.numpy.load(files[_STATISTICS])["means"]}


def upgrade_quotient_model(tensors: Arrays, anchor_embeddings: Matrix) -> Arrays:
    """Give a FedQ site's own head of format 1 its origin, which was always the anchors' mean."""
    if f"{OWN_HEAD}weights" not in tensors:
        return tensors
    return {f"{OWN_HEAD}origin": CentredSpace(anchor_embeddings).origin} | tensors


def upgrade_summary(arrays: Arrays) -> Arrays:
    """Return the arrays of a site's summary of format 1 or 2 as those of format 3."""
    arrays = dict(arrays)
    if "own_squares" in arrays:  # Version 0.1's `transport` sent whole moments, and its anchors.
        own = Moments.from_arrays(arrays | {"own_counts": arrays["counts"]}, "own")
        compact = CompactMoments.of_scatter(own.counts, own.means, own.scatter)
        kept = {k: array for k, array in arrays.items() if not k.startswith(("own_", "anchor_"))}
        return kept | transport_arrays(compact, arrays["own_anchors"].astype(np.float64))
    if "anchor_squares" in arrays:  # With all of its axes, the scatter loses nothing.
        whole = Moments.from_arrays(arrays | {"anchor_counts": arrays["counts"]}, "anchor")
        values, vectors = np.linalg.eigh(whole.scatter)
        axes = (vectors * np.sqrt(values.clip(min=0))).T
        arrays |= {"anchor_axes": axes.astype(np.float32, order="C"), "anchor_rest": np.zeros(())}
        del arrays["anchor_squares"]
    elif "profiles" in arrays and "anchor_sums" not in arrays:
        arrays.setdefault("profile_squares", np.zeros(()))  # Nothing is known of the spread.
    if "own_diagonal" in arrays:
        arrays["own_rest"] = arrays.pop("own_diagonal")
    return arrays


def readout_in_model(tensors: Arrays, anchor_embeddings: Matrix) -> LinearReadout | None:
    """Return the classifier of a FedQ model of format 1, which holds the sums and no heads.

    It is not folded into one linear head, since it was calibrated as it is.
    """
    return LinearReadout.of(tensors, anchor_embeddings) if has_classifier(tensors) else None


def encoder_as_it_was_loaded(
    encoder: "Encoder", whole_image: bool, fingerprints: Container[str], folder: Path, name: object
) -> "Encoder | None":
    """Return an encoder as version 0.1 wrongly loaded it, if a run has that one's fingerprint."""
    if not (correction := encoder.correction):
        return None
    view = correction.preprocessing.of_whole_image() if whole_image else correction.preprocessing
    former = type(encoder)(encoder.network, view, correction.extract)
    if former.fingerprint not in fingerprints:
        return None
    logger.warning(
        'Warning: the fedsight that made %s loaded "%s" wrongly: it %s. The run predicts as it did '
        "then. A new run will use the model rightly.",
        *(folder, name, correction.fault),
    )
    former.config_id = encoder.config_id
    return former


def wrongly_loaded_hint(folder: Path) -> str:
    """Return what to add when an encoder is refused that version 0.1 took."""
    return (
        f"If {folder} was made with this same encoder, an earlier fedsight loaded it wrongly, and "
        "the run's results were wrong too. Make the run again."
    )


# Splits. Format 1 drew them by the images' positions, and nothing here may change.


def draws_for(split_by: str, seed: int) -> Draws:
    """Return how a run draws its splits. Only a stored run can have them by "order"."""
    return (DrawsByOrder if split_by == "order" else Draws)(seed)


class DrawsByOrder(Draws):
    """The draws with which a stored run or sweep resumes."""

    def grouped(self, catalogue: Catalogue) -> Catalogue:
        """Leave copies apart."""
        return catalogue

    def identify(self, catalogue: Catalogue) -> str:
        """Return a hash that the groups' names do not change."""
        return catalogue.identify()

    def sample(
        self, images: ImageSet, fraction: float, split: Split, site: str, least: int = 1
    ) -> NDArray[np.bool_]:
        """Mark the images of ⌊fraction · n⌋ of a site's groups, in the classes' proportions."""
        labels, group_of = _label_groups(images)
        generator = derive_generator(self.seed, split, site)
        return np.isin(group_of, sample_in_proportion(labels, fraction, generator))

    def partition(
        self, images: ImageSet, classes: Sequence[str], num_sites: int, alpha: float
    ) -> list[ImageSet]:
        """Divide each class's groups among the sites in proportions drawn from Dirichlet(alpha)."""
        labels, group_of = _label_groups(images)
        generator = derive_generator(self.seed, "deal")
        site_of: Indices = np.empty(len(labels), dtype=np.int64)
        for label in np.unique(labels):
            members = generator.permutation(np.flatnonzero(labels == label))
            shares = generator.dirichlet(np.full(num_sites, alpha))
            ends = np.round(np.cumsum(shares) * len(members))
            site_of[members] = np.searchsorted(ends, np.arange(len(members)), side="right")
        return [images.where(site_of[group_of] == site) for site in range(num_sites)]

    def anchors(self, candidates: Sequence[Path], count: int, test: ImageSet) -> tuple[Path, ...]:
        """Draw the anchors from the files whose bytes no test image has."""
        tested = {content_digest(path) for path in test.paths}
        order = derive_generator(self.seed, "anchors").permutation(len(candidates))
        shuffled = (candidates[index] for index in order)
        return tuple(islice((p for p in shuffled if content_digest(p) not in tested), count))


def _label_groups(images: ImageSet) -> tuple[Indices, Indices]:
    """Return each group's rarest label, and for each image the position of its group."""
    rarest_first = np.lexsort((np.bincount(images.labels)[images.labels], images.groups))
    ids, starts = np.unique(images.groups[rarest_first], return_index=True)
    leaders = rarest_first[starts]
    ordered = np.sort(leaders)
    leader_of_image = leaders[np.searchsorted(ids, images.groups)]
    return images.labels[ordered], np.searchsorted(ordered, leader_of_image)
