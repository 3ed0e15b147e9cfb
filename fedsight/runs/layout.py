"""The names of the files in a run folder, and in the private folder beside it."""

import os
from pathlib import Path

from fedsight.core.errors import InputError

RESULT = "result.json"
SETTINGS = "settings.json"
ROUNDS = "rounds.jsonl"
EVALUATION = "evaluation.json"
REPORT = "report.html"
TENSORBOARD = "tensorboard"
MODEL_INFO = "model.json"
MODEL = "model.safetensors"
# The weights that a run started from have this prefix in the model.
PRETRAINED = "pretrained/"
EXPORT = "model.onnx"
CARD_TEXT = "model-card.txt"

# RUN.private/ has all that names an image, a patient or a path, or that one site alone computed.
PRIVATE_SUFFIX = ".private"
OWN_HEADS = "own-heads.safetensors"
# FedQ's anchors, and the sum of the sites' summaries.
ANCHORS = "anchors"
SUMS = "sums.safetensors"
SPLIT_LIST = "split.csv"
WARNINGS = "warnings.txt"
MISTAKES = "mistakes.html"

# A run keeps its files here until it has finished, so a failure leaves an earlier run whole.
# Each of the two folders has one. The checkpoint and the log are in the private folder's.
DRAFT = "unfinished-run"
CHECKPOINT = "checkpoint.safetensors"
FLOWER_LOG = "flower.log"

# Commands make these from a finished run, so they go when the run is replaced.
DERIVED_FILES = (REPORT, CARD_TEXT, EXPORT)

# Every file or folder that a run may write. The result comes first and the settings last, so that
# a folder which is half replaced is known as a run, and never passes for finished.
RUN_FILES = (RESULT, *DERIVED_FILES, EVALUATION, ROUNDS, TENSORBOARD, MODEL_INFO, MODEL, SETTINGS)


def private_folder(folder: Path) -> Path:
    """Return the place of a run's private folder. To read from it, use `reading.find_private`."""
    return Path(os.path.realpath(folder) + PRIVATE_SUFFIX)


def failure_log(folder: Path) -> Path:
    """Return where a failed run leaves Flower's log."""
    return private_folder(folder) / DRAFT / FLOWER_LOG


def damaged(path: Path) -> InputError:
    """Return the error for a run's file that cannot be used."""
    return InputError(f"{path} is missing or damaged. Copy the whole run folder again.")
