"""The gallery of mistakes: one private page, with the images themselves."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from itertools import islice
from pathlib import Path

from PIL import Image

from fedsight.config import Device
from fedsight.core.errors import first_line
from fedsight.core.files import write_whole
from fedsight.datasets.earlier_split import ListedImage
from fedsight.datasets.images.decoding import with_frames
from fedsight.datasets.images.scales import among
from fedsight.models.device import choose_device, read_in_threads
from fedsight.models.loading import load_encoder
from fedsight.models.spec import EncoderSpec
from fedsight.models.warm import frozen_encoder
from fedsight.report.pictures import data_uri, reduced, thumbnail
from fedsight.report.rendering import filled
from fedsight.runs import layout
from fedsight.runs.formats import ModelInfo, TrainedInfo
from fedsight.runs.heat_maps import Explainer, drawn
from fedsight.runs.mistakes import Mistake, doubtful_labels, mistakes_in
from fedsight.runs.model import StoredModel, load_stored_model
from fedsight.runs.reading import read_info
from fedsight.runs.split_list import TestLogits

# A picture of pure noise takes 57 kB, so the page stays under 20 MB.
SIDE, MOST_MISTAKES, MOST_DOUBTS = 224, 160, 40
# Each takes a pass through the encoder.
MOST_HEAT_MAPS = 12

logger = logging.getLogger(__name__)


@contextmanager
def _only_warning(lack: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        logger.warning("Warning: %s (%s).", lack, first_line(error).rstrip("."))


_sparing_the_run = _only_warning("the run is stored, but its gallery of mistakes is not")


@_sparing_the_run
def write_gallery(
    folder: Path,
    images: Sequence[ListedImage],
    tests: Sequence[TestLogits],
    encoders: Mapping[str, EncoderSpec],
    device: Device,
) -> None:
    """Write a finished run's page, given the encoder of each site that has any of the images."""
    info, place = read_info(folder), choose_device(device)
    pretrained = {spec: frozen_encoder(spec, place) for spec in dict.fromkeys(encoders.values())}

    def model_of(classifier: str) -> StoredModel:
        spec = next(s for s, own in pretrained.items() if classifier in ("", own.fingerprint))
        is_tuned = isinstance(info, TrainedInfo) and not info.classifier.frozen
        encoder = load_encoder(spec) if is_tuned else pretrained[spec]
        return load_stored_model(folder, spec.choice, device, encoder=encoder)

    doubts: list[Mistake] = []
    judged, training = 0, [image for image in images if image.split == "train"]
    with _only_warning("the training labels were not cross-validated"):
        for spec, encoder in pretrained.items():
            own = [image for image in training if encoders[image.site] == spec]
            found, count = doubtful_labels(own, info.task, encoder)
            doubts, judged = [*doubts, *found], judged + count
    _write(folder, info, images, tests, model_of, doubts, judged)


@_sparing_the_run
def write_gallery_of_scores(
    folder: Path, images: Sequence[ListedImage], tests: Sequence[TestLogits], model: StoredModel
) -> None:
    """Write the page of `fedsight evaluate`, which has no training images."""
    _write(folder, model.info, images, tests, lambda _: model)


def _write(
    folder: Path,
    info: ModelInfo,
    images: Sequence[ListedImage],
    tests: Sequence[TestLogits],
    model_of: Callable[[str], StoredModel],
    doubts: Sequence[Mistake] = (),
    judged: int = 0,
) -> None:
    mistakes = mistakes_in(tests, images, info)
    shown, doubted = _chosen(mistakes, MOST_MISTAKES), _chosen(doubts, MOST_DOUBTS)
    explainer_of = cache(lambda classifier: Explainer(model_of(classifier)))
    pairs: dict[int, list[str]] = {}
    with _only_warning("the gallery of mistakes has no heat maps"):
        mappable = (number for number, each in enumerate(shown) if each.output is not None)
        for number in islice(mappable, MOST_HEAT_MAPS):
            pairs[number] = _with_heat_map(shown[number], explainer_of(shown[number].classifier))

    def read(path: str) -> list[Image.Image]:
        return [thumbnail(Path(path), SIDE, info.scales)]

    everything = [*shown, *doubted]
    plain = list(dict.fromkeys(m.image.path for n, m in enumerate(everything) if n not in pairs))
    (read_all,) = read_in_threads([[partial(read, path) for path in plain]], ahead=0)
    pictures = {path: [data_uri(own)] for path, (own,) in zip(plain, read_all, strict=True)}
    cards = [(m, pairs.get(n) or pictures[m.image.path]) for n, m in enumerate(everything)]
    home = os.path.commonpath(
        [Path(m.image.path).absolute().parent for m in everything] or [folder]
    )
    page = filled(
        "mistakes.html.md",
        mistakes=cards[: len(shown)],
        doubts=cards[len(shown) :],
        wrong=len(mistakes),
        wrong_images=len({mistake.image.path for mistake in mistakes}),
        tested=len({str(path) for test in tests for path in test.paths}),
        classifiers=len({test.classifier for test in tests}),
        doubtful=len(doubts),
        judged=judged,
        trained=sum(image.split == "train" for image in images),
        sites=sorted({each.image.site for each in everything}),
        pairs=sorted({(each.label, each.answer) for each in everything}),
        home=home,
        below_home=lambda path: os.path.relpath(path, home),
    )
    target = layout.private_folder(folder) / layout.MISTAKES
    write_whole(target, page.encode(), private=True)
    logger.info("Mistakes, with their images: %s", target)


def _chosen(mistakes: Sequence[Mistake], most: int) -> list[Mistake]:
    """Return the most confident, in order. Half the room is shared among the filters' choices."""
    ranked = sorted(mistakes, key=lambda each: (-each.confidence, each.image.sha256))
    earlier: Counter[tuple[str, str, str]] = Counter()
    turns = []
    for position, each in enumerate(ranked):
        earlier[kind := (each.image.site, each.label, each.answer)] += 1
        turns.append((0 if position < most // 2 else earlier[kind], position))
    return [ranked[position] for position in sorted(at for _, at in sorted(turns)[:most])]


def _with_heat_map(mistake: Mistake, explainer: Explainer) -> list[str]:
    """Return an image or, of a case, the frame with the most evidence, and then its heat map."""
    assert mistake.output is not None
    path, view = Path(mistake.image.path), explainer.view
    maps = explainer.cached_evidence(path, mistake.output)
    frames = with_frames(path, partial(reduced, side=SIDE), view.frames, SIDE, among(view.scales))
    best = maps.max(axis=(1, 2)).argmax()
    return [data_uri(frames[best]), data_uri(drawn(frames[best], maps[best], view))]
