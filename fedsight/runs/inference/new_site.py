"""A finished model at a site that took no part: scored there, or adapted, with no server."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedsight.algorithms.adaptation import (
    FEWEST_TO_ADAPT,
    Correction,
    Shift,
    Typical,
    find_shift,
    fit_to_labels,
)
from fedsight.config import Settings
from fedsight.core.arrays import Integers, Mask, Matrix
from fedsight.core.errors import InputError
from fedsight.core.progress import report_progress
from fedsight.core.seeds import derive_seed
from fedsight.core.wording import counted, percent, quoted
from fedsight.datasets.catalogue import ImageSet
from fedsight.datasets.earlier_split import ListedImage, read_split_list, splits_in
from fedsight.datasets.images.scales import for_new_source
from fedsight.datasets.partition import SiteSplits, assign_folds
from fedsight.datasets.source_scales import measure_scales
from fedsight.evaluation.assessment import Assessment, assess_here
from fedsight.evaluation.figures import OperatingPoint
from fedsight.evaluation.rule import Calibration
from fedsight.evaluation.tally import Predictions
from fedsight.evaluation.task import Task
from fedsight.models.device import feed
from fedsight.models.embedding import batch_size_of, embed
from fedsight.models.feature_cache import Features
from fedsight.report.page import write_report_or_warn
from fedsight.runs import layout, reading
from fedsight.runs.cautions import (
    UNTESTED_THRESHOLD,
    about_the_data,
    unfamiliar_images,
    with_cautions,
)
from fedsight.runs.finished import Run
from fedsight.runs.formats import Adaptation, Caution, RunResult, SiteResult, TrainedCard
from fedsight.runs.inference.fedq_adapt import QuotientAdapter
from fedsight.runs.inference.stored_model import StoredModel
from fedsight.runs.split_list import TestLogits, list_images
from fedsight.runs.writing import RunWriter

_FOLDS, _FEWEST_GROUPS = 5, 4
_ENOUGH_UNLABELLED = 100
_NEARLY_ONE_CLASS = 0.9
# Some images of the right kind are always flagged.
_MANY_UNFAMILIAR = 0.2


@dataclass(frozen=True)
class NewSite:
    """A finished run with its model and its encoder's name, and what is known of the new data."""

    run: Path
    model: StoredModel
    encoder: str
    settings: Settings
    warnings: Sequence[str]

    def evaluate(
        self, sites: Mapping[str, ImageSet], group_names: Mapping[Path, str], writer: RunWriter
    ) -> RunResult:
        """Score the model on labelled images, and store the figures and the report."""
        features = {name: self._features(images.paths) for name, images in sites.items()}
        tests = {
            name: _predictions(name, self._scores(features[name]), images)
            for name, images in sites.items()
        }
        rule = self.model.rule
        assessment = self._assess(
            tests, rule.calibration, rule.threshold and rule.threshold.confidence
        )
        point, earlier = assessment.operating_point, self._origin
        if point and rule.threshold and (then := earlier.operating_point):
            point.set_in_adapting = then.set_in_adapting
            if not earlier.per_encoder:  # The rates there are of several classifiers together.
                point.validation = then.validation
        per_site = {
            name: SiteResult(
                encoder=self.encoder,
                largest_upload_bytes=0,
                test_images=len(images),
                **assessment.for_a_site(name),
            )
            for name, images in sites.items()
        }
        result = self._result(
            assessment,
            [*self._image_cautions(np.vstack(list(features.values())))],
            made_by="evaluate",
            test_copies=len(splits_in(self._seen, ImageSet.join(sites.values()).paths)),
            per_site=per_site,
        )
        writer.begin(self.settings)
        if assessment.figures:
            writer.record_evaluation(assessment.figures)
        splits = [SiteSplits(name, test=images) for name, images in sites.items()]
        fingerprint = self.model.encoder.fingerprint
        writer.record_split(
            list_images(splits, self.model.classes, group_names),
            (
                TestLogits(
                    list(map(str, sites[name].paths)), test.logits, fingerprint, self.encoder
                )
                for name, test in tests.items()
            ),
            self.model.card,
        )
        writer.finish(result, write_report_or_warn)
        return result

    def adapt_to_labels(
        self, images: ImageSet, unlabelled: Sequence[Path], writer: RunWriter
    ) -> RunResult:
        """Store the model with a head for these images. Each is scored by one that never saw it.

        The site's `unlabelled` images help to find its shift, which is taken away first.
        """
        card = self.model.card
        cautions = list(_label_cautions(images, card.classes))
        features, labels = self._features(images.paths), images.labels
        before = self.model.rule.answers(self._scores(features))
        if self._take_scale_of([*images.paths, *unlabelled]):
            features = self._features(images.paths)
        logits, points = self._logits_and_points(features)
        shift = (
            self._shift(np.vstack([features, self._features(unlabelled)])) if unlabelled else None
        )

        def fit(rows: Mask) -> Correction:
            if not shift:
                return fit_to_labels(logits[rows], points[rows], labels[rows])
            return fit_to_labels(logits[rows] - shift.offset, points[rows], labels[rows]).after(
                shift
            )

        after = np.empty((len(images), len(card.classes)))
        folds = assign_folds(images, _FOLDS, seed=0)
        for fold in np.unique(folds):
            rest = folds != fold
            after[~rest] = fit(rest)(logits[~rest], points[~rest])
        calibration = self._task.fit_calibration([self._task.calibration_counts(after, labels)])
        # The pairing that compares a site with itself alone compares before and after here.
        held_out = _predictions("", after, images, before)
        point, doubts = self._adapted_threshold(calibration, held_out)
        assessment = self._assess({"": held_out}, calibration, point.threshold if point else None)
        figures = assessment.figures
        assert figures is not None
        paired = figures.overall
        figures.curve = None
        figures.overall = figures.per_site[""] = paired.model_copy(
            update={"alone": None, "gain": None}
        )
        result = self._result(
            replace(assessment, operating_point=point),
            [*doubts, *cautions, *self._image_cautions(features)],
            made_by="adapt",
            test_copies=len(splits_in(self._seen, images.paths)),
            adaptation=Adaptation(
                images=len(images),
                unlabelled=len(unlabelled),
                labelled=True,
                before=paired.alone,
                gain=paired.gain,
            ),
        )
        correct, typical = fit(np.ones(len(images), bool)), self._typical
        if typical and shift:
            typical = replace(typical, logits=typical.logits + shift.offset)
        typical = typical and typical.corrected(correct, points, labels)
        self._store(correct, typical, calibration, point, writer)
        self._record_seen(images, writer)
        writer.record_evaluation(figures)
        writer.finish(result, write_report_or_warn)
        return result

    def adapt_without_labels(self, paths: Sequence[Path], writer: RunWriter) -> RunResult:
        """Store the model less the site's shift, or as it is if the images show none."""
        card = self.model.card
        if self._typical is None:
            raise InputError(
                f"{self.run} cannot be adapted without labels, since it holds no description of "
                "its training images. Sort a few images into folders that are named as the classes."
            )
        if len(paths) < FEWEST_TO_ADAPT:
            raise InputError(
                f"Adapting without labels needs at least {FEWEST_TO_ADAPT} images, and "
                f"{self.settings.data} has {len(paths)}. Add more, or sort a few into folders that "
                "are named as the classes."
            )
        self._take_scale_of(paths)
        features = self._features(paths)
        calibration = self.model.rule.calibration
        if shift := self._shift(features):
            calibration = calibration and calibration.assuming(shift.shares)
        point, cautions = self._adapted_threshold(calibration)
        result = self._result(
            Assessment(None, {"": calibration} if calibration else {}, operating_point=point),
            [*cautions, *_shift_cautions(shift, len(paths)), *self._image_cautions(features)],
            made_by="adapt",
            adaptation=Adaptation(images=len(paths), labelled=False, changed=bool(shift)),
        )
        shift = shift or Shift(*np.zeros((2, len(card.classes))))
        correct = shift.correction(self._logits_and_points(features[:1])[1].shape[1])
        self._store(correct, self._typical, calibration, point, writer)
        self._record_seen(ImageSet(), writer)
        writer.finish(result, write_report_or_warn)
        return result

    def _take_scale_of(self, paths: Sequence[Path]) -> bool:
        """Read deep images on this site's scale from now on, if it has one, and tell if so."""
        encoder = self.model.encoder
        stored = encoder.preprocessing.scales
        if stored is None or not (measured := measure_scales([paths], self.settings)):
            return False
        scales = (for_new_source(measured[0], stored),)
        encoder.preprocessing = replace(encoder.preprocessing, scales=scales)
        return scales != stored

    def _assess(
        self,
        tests: Mapping[str, Predictions],
        calibration: Calibration | None,
        threshold: float | None,
    ) -> Assessment:
        """Test a model whose rule is known."""
        sites = {name: (None, test) for name, test in tests.items()}
        return assess_here(
            self._task, sites, calibration, {} if threshold is None else {"": threshold}
        )

    def _adapted_threshold(
        self, calibration: Calibration | None, held_out: Predictions | None = None
    ) -> tuple[OperatingPoint | None, list[Caution]]:
        """Set the threshold again if there are labels enough, or else keep the run's.

        That can be kept only as far as the adapted model's confidences are calibrated too.
        """
        if self._task.positive is None:
            return None, []
        point = assess_here(self._task, {"": (held_out, None)}, calibration).operating_point
        assert point is not None
        point.set_in_adapting, point.left_out = held_out is not None, []
        if point.threshold is not None and not point.target:
            return point, []
        if point.threshold is not None:
            return point, [_untested_threshold("was set again on these same images")]
        if not (calibration and (former := self.model.rule.recalibrated(calibration).threshold)):
            return point, []
        then = self._origin.operating_point
        point.threshold, point.set_on, point.validation = former.confidence, 0, None
        point.set_in_adapting = bool(then and then.set_in_adapting)
        lack = f"too few labels for a new one, which takes {self._task.images_for_threshold}"
        origin = f"is still that of the run, since there are {lack if held_out else 'no labels'}"
        return point, [_untested_threshold(origin)]

    @cached_property
    def _task(self) -> Task:
        return self.settings.task_for(self.model.classes)

    @cached_property
    def _origin(self) -> RunResult:
        return reading.read_origin(self.run)

    @cached_property
    def _quotient(self) -> QuotientAdapter:
        return QuotientAdapter.of(self.run, self.model.encoder)

    @property
    def _typical(self) -> Typical | None:
        is_trained = isinstance(self.model.card, TrainedCard)
        return self.model.typical if is_trained else self._quotient.head.typical

    def _shift(self, features: Features) -> Shift | None:
        logits, _ = self._logits_and_points(features)
        return find_shift(logits, features, self._typical) if self._typical else None

    def _logits_and_points(self, features: Features) -> tuple[Matrix, Matrix]:
        """Return what a `Correction` takes: the head's logits, and its linear layer's inputs."""
        card = self.model.card
        if isinstance(card, TrainedCard):
            return self._scores(features), card.classifier.head_input(features)
        readout = self._quotient.head.readout
        return readout(features), readout.place(features)

    def _store(
        self,
        correction: Correction,
        typical: Typical | None,
        calibration: Calibration | None,
        point: OperatingPoint | None,
        writer: RunWriter,
    ) -> None:
        card, tensors = reading.read_model(self.run)
        threshold = point.threshold if point else None
        scales = self.model.encoder.preprocessing.scales
        writer.begin(self.settings)
        if not isinstance(card, TrainedCard):
            self._quotient.store(correction, self.encoder, calibration, threshold, scales, writer)
            return
        changes = {"calibration": calibration, "own_calibration": None, "threshold": threshold}
        card.scales = scales
        if self.model.statistics:  # They give the training images away, so they are not copied.
            changes["familiar_distance"] = None
        tensors |= correction.applied_to(tensors) | (typical.tensors() if typical else {})
        file, prefix = reading.pretrained_weights(self.run, card)
        start = reading.read_tensors(file) if file else {}
        writer.record_encoder(
            {n.removeprefix(prefix): start[n] for n in start if n.startswith(prefix)}
        )
        writer.record_model(card.model_copy(update=changes), tensors)

    @cached_property
    def _seen(self) -> list[ListedImage]:
        """Return the images whose labels shaped the model, as far as this user can know them."""
        file = reading.find_private(self.run, layout.SPLIT_LIST)
        return [image for image in read_split_list(file) if image.split != "test"] if file else []

    def _record_seen(self, labelled: ImageSet, writer: RunWriter) -> None:
        """List what the adapted model has seen, so that `evaluate` can tell."""
        own = list_images([SiteSplits("", train=labelled)], self.model.classes, {})
        if seen := [*self._seen, *own]:
            writer.record_split(seen, ())

    def _result(self, assessment: Assessment, cautions: list[Caution], **own: Any) -> RunResult:
        inherited = {"method", "classes", "validation_accuracy", "forecast"}
        earlier = self._origin
        values = earlier.model_dump(include=inherited) | {"sites": earlier.sites_in_model}
        values |= {
            "bytes_per_site": 0,
            "per_site": {},
            **assessment.for_the_result(self.model.classes),
        }
        run = Run(RunResult(**values | own), self.settings.resolved(), assessment.figures)
        return with_cautions(run, [*cautions, *about_the_data(self.warnings)])

    def _image_cautions(self, features: Features) -> Iterator[Caution]:
        flags = self.model.unfamiliar(features)
        if flags.mean() > _MANY_UNFAMILIAR:
            yield unfamiliar_images(int(flags.sum()), len(flags))

    @torch.inference_mode()
    def _features(self, paths: Sequence[Path]) -> Features:
        """Return what the model's head takes. Only a frozen encoder's can be cached."""
        model, encoder = self.model, self.model.encoder
        if model.body is encoder:
            return embed(encoder, paths)
        readers = [partial(encoder.preprocessing.read, path) for path in paths]
        size = batch_size_of(encoder)
        batches = feed((readers[i : i + size] for i in range(0, len(paths), size)), encoder.device)
        parts = []
        for pixels in batches:
            parts.append(model.padded_features(255 * pixels)[: len(pixels)].cpu())
            report_progress("Encoding images", len(parts) * size, len(paths))
        return torch.cat(parts).numpy()

    @torch.inference_mode()
    def _scores(self, features: Features) -> Matrix:
        inputs = torch.from_numpy(features).to(self.model.encoder.device)
        scores: Matrix = self.model.head(inputs).cpu().numpy()
        return scores


def _predictions(
    name: str, scores: Matrix, images: ImageSet, before: Integers | None = None
) -> Predictions:
    return Predictions(scores, images.labels, images.groups, derive_seed(0, name), before)


def _untested_threshold(origin: str) -> Caution:
    return Caution(
        kind=UNTESTED_THRESHOLD,
        text=f"The threshold {origin}, so it is untested. Check it with `fedsight evaluate` on "
        "other labelled images.",
    )


def _label_cautions(images: ImageSet, classes: Sequence[str]) -> Iterator[Caution]:
    """Refuse labels that cannot be adapted to, and warn of those that hardly can."""
    name, share = _commonest(images.labels, classes)
    if share == 1:
        raise InputError(
            f'All the labelled images are of the class "{name}", so the site\'s look cannot be '
            "told from that class's. Add a few images of each other class."
        )
    if (groups := len(np.unique(images.groups))) < _FEWEST_GROUPS:
        raise InputError(
            f"Adapting needs at least {_FEWEST_GROUPS} labelled images, or groups of them, and "
            f"there are {groups}. Five of each class are a good start."
        )
    if share >= _NEARLY_ONE_CLASS:
        yield Caution(
            kind="one-class",
            text=f"{percent(share)} of the images are of one class, {quoted(name)}, so the "
            "accuracy says little of the others, which adapting may have harmed.",
        )


def _shift_cautions(shift: Shift | None, images: int) -> Iterator[Caution]:
    if not shift:
        yield Caution(
            kind="unchanged",
            text="These images show no clear shift from the training images, or one that a common "
            "class would explain, so the head is as it was. To adapt it, label a few of them.",
        )
        return
    if images < _ENOUGH_UNLABELLED:
        yield Caution(
            kind="few-images",
            text=f"With only {counted(images, 'image')}, adapting is unreliable. "
            f"{_ENOUGH_UNLABELLED} or more are better.",
        )
    yield Caution(
        kind="untested",
        text="Adapting without labels helps on average, but not at every site. Check it on "
        "labelled images.",
    )


def _commonest(labels: Integers, classes: Sequence[str]) -> tuple[str, float]:
    counts = np.bincount(labels)
    return classes[int(counts.argmax())], counts.max() / len(labels)
