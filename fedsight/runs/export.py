"""A run's model as one ONNX file, from the pixels of an image of any size to its answer."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import onnx
import torch
from torch import Tensor, nn

from fedsight.algorithms.colours import table_of
from fedsight.core.errors import InputError, first_line
from fedsight.core.findings import classes_of
from fedsight.datasets.images.pictures import OVERSAMPLING
from fedsight.evaluation.rule import Calibration, FindingRules, Rule
from fedsight.models.encoder import Preprocessing, pool_frames
from fedsight.runs.formats import FORMAT_VERSION
from fedsight.runs.model import StoredModel

OPSET = 20
_CASE_OUTPUTS = ["case_confidences", "case_labels"]
_FILTERS = {"bilinear": "linear", "bicubic": "cubic"}

# `Preprocessing.frame` in ONNX's own text format. Like Pillow, it scales one side at a time, and
# rounds to 8 bits after each.
_FRAMING = """
<ir_version: {ir_version}, opset_import: ["" : {opset}]>
framing (uint8[batch, height, width, 3] images) => (float[batch, 3, {size}, {size}] framed)
<
  int64[1] resize = {{{resize}}}, int64[2] size = {{{size}, {size}}}, int64[2] axes = {{2, 3}},
  int64[2] origin = {{0, 0}}, float black = {{0}}, float white = {{255}}, float half = {{0.5}}
>
{{
  bytes = Transpose <perm = [0, 3, 1, 2]> (images)
  source = Cast <to = 1> (bytes)
  sides = Shape <start = 2> (source)
  unit = {unit} (sides)
  product = Mul (sides, resize)
  scaled = Div (product, unit)
  new_height, new_width = Split <num_outputs = 2> (scaled)
  {widen}
  {heighten}
  spare = Sub (scaled, size)
  real_spare = Cast <to = 1> (spare)
  margin = Mul (real_spare, half)
  whole_margin = Round (margin)
  corner = Cast <to = 7> (whole_margin)
  start = Max (corner, origin)
  end = Add (start, size)
  cropped = Slice (tall, start, end, axes)
  square = {pad}
  {recolour}
}}
"""
_RECOLOURING = """
  table = Constant <value = float[768] {{{table}}}> ()
  channels = Constant <value = int64[3, 1, 1] {{0, 256, 512}}> ()
  values = Cast <to = 7> (square)
  places = Add (values, channels)
  framed = Gather (table, places)
"""
_SCALING = """
  {to}_exact = Resize <
    axes = [{axis}], mode = "{mode}", antialias = 1, cubic_coeff_a = -0.5, exclude_outside = 1
  > ({source}, , , {length})
  {to}_raised = Add ({to}_exact, half)
  {to}_whole = Floor ({to}_raised)
  {to} = Clip ({to}_whole, black, white)
"""

logger = logging.getLogger(__name__)


def to_onnx(model: StoredModel, card_text: str) -> bytes:
    """Return the content of the file. The model must be on the CPU."""
    rule, threshold = model.rule, model.rule.threshold
    try:
        network = _trace(model)
        framing = framing_graph(model.encoder.preprocessing, network.ir_version)
        whole = onnx.compose.merge_models(
            framing, network, [("frame/framed", "pixels")], name="fedsight", doc_string=card_text
        )
        del whole.metadata_props[:]
        metadata = {
            "format_version": FORMAT_VERSION,
            "classes": model.classes,
            "calibrated": rule.is_calibrated,
            "class_shares": rule.shares,
            "positive": model.info.positive if threshold else None,
            "threshold": threshold.confidence if threshold else None,
            "model_card": card_text,
            "jpeg_draft_size": [OVERSAMPLING * model.encoder.preprocessing.resize] * 2,
            "scales": model.encoder.preprocessing.scales,
            "frames": model.encoder.preprocessing.frames,
        }
        if isinstance(rule, FindingRules):
            metadata["thresholds"] = rule.thresholds
        onnx.helper.set_model_props(whole, {k: json.dumps(v) for k, v in metadata.items()})
        content: bytes = whole.SerializeToString()
    except Exception as error:  # The exporter runs the encoder's code, which may raise anything.
        raise InputError(
            f"This encoder cannot be written as ONNX: {first_line(error.__cause__ or error)}. "
            "Use `fedsight predict` or `fedsight.load`, or another encoder."
        ) from error
    return content


class _RuleLayer(nn.Module):
    """Maps logits to the confidences and the answers, as `Rule` does."""

    def __init__(self, rule: Rule, num_classes: int) -> None:
        super().__init__()
        self.rule = rule
        classes, threshold = torch.arange(num_classes), rule.threshold
        calibration = rule.calibration or Calibration(temperature=1)
        # In float32, a threshold near 0 or 1 would be rounded past many images.
        number = partial(torch.tensor, dtype=torch.float64 if threshold else torch.float32)
        self.temperature = nn.Buffer(number(calibration.temperature))
        self.intercepts = nn.Buffer(number(calibration.intercepts or 0))
        if threshold:
            self.least = nn.Buffer(number(threshold.confidence))
            self.is_positive = nn.Buffer(classes == threshold.label)

    def forward(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        scores = logits.to(self.temperature.dtype) / self.temperature + self.intercepts
        confidences = scores.softmax(dim=1)
        if not (threshold := self.rule.threshold):
            return confidences, logits.argmax(dim=1)
        reached = confidences[:, threshold.label] >= self.least
        others = logits.masked_fill(self.is_positive, -torch.inf).argmax(dim=1)
        return confidences.float(), others.masked_fill(reached, threshold.label)


class _FindingsLayer(nn.ModuleList):
    """Has a `_RuleLayer` for each finding, and does what `FindingRules` does."""

    def forward(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        confidences, answers = zip(
            *(own(logits[:, classes_of(f)]) for f, own in enumerate(self)), strict=True
        )
        return torch.stack(confidences, dim=1)[:, :, 1], torch.stack(answers, dim=1)


class _WithRule(nn.Module):
    """Gives the images' confidences and answers.

    If the model reads clips and volumes, it also gives those of all the images as one case.
    """

    def __init__(self, model: StoredModel) -> None:
        super().__init__()
        self.model = model
        self.decide: nn.Module = _RuleLayer(model.rule, len(model.classes))
        if isinstance(model.rule, FindingRules):
            self.decide = _FindingsLayer(_RuleLayer(own, 2) for own in model.rule.findings)

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        features = self.model.features(pixels)
        cases = [pool_frames(features[None])] if self.model.info.frames else []
        return tuple(x for each in (features, *cases) for x in self.decide(self.model.head(each)))


def _trace(model: StoredModel) -> onnx.ModelProto:
    size = model.encoder.preprocessing.size
    with _quiet_exporter():
        program = torch.onnx.export(
            _WithRule(model).eval(),
            (torch.zeros(2, 3, size, size),),
            input_names=["pixels"],
            output_names=["confidences", "labels", *_CASE_OUTPUTS * bool(model.info.frames)],
            dynamic_shapes=({0: "batch"},),
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    # The exporter's notes hold stack traces, with the paths of this machine.
    graph = program.model.graph
    graph.metadata_props.clear()
    for node in graph.all_nodes():
        node.metadata_props.clear()
    network: onnx.ModelProto = program.model_proto
    return network


def framing_graph(preprocessing: Preprocessing, ir_version: int) -> onnx.ModelProto:
    """Return the first part of the file, which scales, crops and matches colours."""
    if preprocessing.interpolation not in _FILTERS:
        logger.warning(
            "Warning: the file scales images with the bicubic filter, not the encoder's own %s, "
            "so its answers may differ a little from those of `fedsight predict`.",
            preprocessing.interpolation,
        )
    mode = _FILTERS.get(preprocessing.interpolation, "cubic")
    too_small = preprocessing.resize < preprocessing.size
    recolour = "framed = Identity (square)"
    if match := preprocessing.colour_match:
        recolour = _RECOLOURING.format(table=", ".join(map(str, table_of(match))))
    text = _FRAMING.format(
        ir_version=ir_version,
        opset=OPSET,
        size=preprocessing.size,
        resize=preprocessing.resize,
        unit="Identity" if preprocessing.squash else "ReduceMin",
        widen=_SCALING.format(source="source", to="wide", axis=3, length="new_width", mode=mode),
        heighten=_SCALING.format(source="wide", to="tall", axis=2, length="new_height", mode=mode),
        pad="CenterCropPad <axes = [2, 3]> (cropped, size)" if too_small else "Identity (cropped)",
        recolour=recolour,
    )
    # A prefix keeps these names apart from the network's.
    return onnx.compose.add_prefix(onnx.parser.parse_model(text), "frame/", rename_inputs=False)


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """Hide the exporter's remarks on its own workings, which a user cannot act on."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)
