"""The names of the files in a run folder."""

RESULT = "result.json"
SETTINGS = "settings.json"
ROUNDS = "rounds.jsonl"
EVALUATION = "evaluation.json"
REPORT = "report.html"
TENSORBOARD = "tensorboard"
MODEL_CARD = "model.json"
MODEL = "model.safetensors"
ENCODER = "encoder.safetensors"
STATISTICS = "statistics.safetensors"
EXPORT = "model.onnx"
CARD_TEXT = "model-card.txt"
ANCHORS = "anchors"
PRIVATE = "private"
OWN_HEADS = f"{PRIVATE}/own-heads.safetensors"
SPLIT_LIST = f"{PRIVATE}/split.csv"

# A run keeps its files here until it has finished, so a failure leaves an earlier run whole.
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
