"""The names of the files in a run folder, and in the private folder beside it."""

import os
from pathlib import Path

RESULT = "result.json"
SETTINGS = "settings.json"
ROUNDS = "rounds.jsonl"
EVALUATION = "evaluation.json"
REPORT = "report.html"
TENSORBOARD = "tensorboard"
MODEL_CARD = "model.json"
MODEL = "model.safetensors"
# The weights that a run started from have this prefix in the model. Format 1 has a file for them.
PRETRAINED = "pretrained/"
ENCODER = "encoder.safetensors"
STATISTICS = "statistics.safetensors"
EXPORT = "model.onnx"
CARD_TEXT = "model-card.txt"
# Where format 1 has its private files.
PRIVATE = "private"

# RUN.private/ has all that names an image, a patient or a path, or that one site alone computed.
PRIVATE_SUFFIX = ".private"
OWN_HEADS = "own-heads.safetensors"
# FedQ's anchors, which format 1 has in the run folder, and the sum of the sites' summaries.
ANCHORS = "anchors"
SUMS = "sums.safetensors"
SPLIT_LIST = "split.csv"
WARNINGS = "warnings.txt"

# A run keeps its files here until it has finished, so a failure leaves an earlier run whole.
# Each of the two folders has one. The checkpoint and the log are in the private folder's.
DRAFT = "unfinished-run"
CHECKPOINT = "checkpoint.safetensors"
FLOWER_LOG = "flower.log"

# Commands make these from a finished run, so they go when the run is replaced.
DERIVED_FILES = (REPORT, EXPORT)

# Every file or folder that a run may write. The result comes first and the settings last, so that
# a folder which is half replaced is known as a run, and never passes for finished.
RUN_FILES = (
    *(RESULT, REPORT, EVALUATION, ROUNDS, TENSORBOARD),
    *(MODEL_CARD, CARD_TEXT, MODEL, ENCODER, STATISTICS, EXPORT, ANCHORS, PRIVATE, SETTINGS),
)


def private_folder(folder: Path) -> Path:
    """Return the place of a run's private folder. To read from it, use `reading.find_private`."""
    return Path(os.path.realpath(folder) + PRIVATE_SUFFIX)


def failure_log(folder: Path) -> Path:
    """Return where a failed run leaves Flower's log."""
    return private_folder(folder) / DRAFT / FLOWER_LOG
