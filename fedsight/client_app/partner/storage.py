"""What a site keeps: the server's files, and its own head, warnings and split.

These last are never sent. They wait beside the site's file until its copy of the run arrives, which
may be after a restart.
"""

import hashlib
import json
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
from pydantic import ConfigDict, TypeAdapter

from fedsight.algorithms.adaptation import Typical
from fedsight.core.arrays import Arrays
from fedsight.core.errors import RefusalError
from fedsight.core.files import write_whole_folder
from fedsight.datasets.earlier_split import ListedImage
from fedsight.datasets.images.decoding import identify_images
from fedsight.deployment.kits import write_file
from fedsight.models.spec import EncoderSpec
from fedsight.runs import layout, migrations
from fedsight.runs.formats import (
    FORMAT_VERSION,
    Caution,
    ModelInfo,
    RunResult,
    StoredSettings,
    Versioned,
    tensors_to_bytes,
    to_json,
)
from fedsight.runs.ownership import RESERVED
from fedsight.runs.reading import stored_settings_in, without_pretrained
from fedsight.runs.sharing import shared_info, shared_result
from fedsight.runs.site_copy import with_encoder
from fedsight.runs.split_list import TestLogits, split_list
from fedsight.runs.summaries import SUFFIX

RECEIVED = "received"
MODELS = "models"
OWN_HEADS = "own-heads"
OWN_SPLITS = "own-splits"

# A site writes its own report and private files, so it takes neither from the server.
_DELIVERED = {
    *(layout.RESULT, layout.SETTINGS, layout.MODEL_INFO, layout.MODEL, layout.ANCHORS, layout.SUMS),
    *migrations.FORMER_MODEL_FILES,
}
_ENCODER: TypeAdapter[EncoderSpec | None] = TypeAdapter(EncoderSpec | None)


def store_received(home: Path, files_id: str, files: Mapping[str, bytes]) -> None:
    """Keep a run's files under the hash that the server gives for them, in place of a bad copy."""
    folder = home / RECEIVED / _safe_name(files_id)
    if _files_if_intact(folder, files_id) is None:
        shutil.rmtree(folder, ignore_errors=True)
        _write_folder(folder, files)


def received_files(home: Path, files_id: str) -> tuple[Path, ...]:
    """Return a run's files in their order, after checking them against their hash."""
    if paths := _files_if_intact(home / RECEIVED / _safe_name(files_id), files_id):
        return paths
    raise RefusalError(
        f"the files that the server sent are missing or changed in {RECEIVED}/. "
        "--resume sends them again."
    )


def store_copy(home: Path, run_name: str, sent: Mapping[str, bytes], encoder: str | None) -> Path:
    """Complete the site's copy of a run with all that it kept, and return the new run folder.

    The folder's name depends on its content, so it replaces no other.
    """
    files = {name: content for name, content in sent.items() if name.split("/")[0] in _DELIVERED}
    if encoder:
        files = with_encoder(files, encoder)
    model = _as_tested(files)
    findings = _path_for(home / OWN_HEADS, migrations.key_of_own_findings(files) or model)
    for path, add in (
        (findings, _add_findings),
        (_path_for(home / OWN_SPLITS, model), _add_split),
        (_path_for(home / OWN_HEADS, model, SUFFIX), _add_shared_head),
    ):
        if path.exists():  # The site may have missed that part of the run.
            add(files, path.read_bytes())

    digest = hashlib.sha256(b"".join(files[name] for name in sorted(files))).hexdigest()
    folder = home / MODELS / f"{_safe_name(run_name)}-{digest[:8]}"
    shared = {name: files[name] for name in files if name in RESERVED}
    private = {name: content for name, content in files.items() if name not in shared}
    # The site's own warnings and the place of its own encoder are private too.
    result, warnings = shared_result(RunResult.model_validate_json(files[layout.RESULT]))
    info, places = shared_info(_info_in(files))
    shared |= {layout.RESULT: to_json(result), layout.MODEL_INFO: to_json(info)}
    private |= warnings | places
    stored = StoredSettings.model_validate_json(files[layout.SETTINGS])
    stored.run_id = stored.run_id or digest[:16]
    shared[layout.SETTINGS] = to_json(stored)
    stored.files = [*private, layout.SETTINGS]
    private[layout.SETTINGS] = to_json(stored)
    if not layout.private_folder(folder).exists():
        _write_folder(layout.private_folder(folder), private, private=True)
    if not folder.exists():
        _write_folder(folder, shared)
    return folder


def _as_tested(files: Mapping[str, bytes]) -> Arrays:
    """Return a delivered model as the site had it for the test."""
    tensors = safetensors.numpy.load(files.get(layout.SUMS) or files[layout.MODEL])
    Typical.take_from(model := without_pretrained(tensors))
    return model


def copy_of_run(home: Path, key: str) -> Path:
    """Return the site's copy of the run that has this id."""
    for model in sorted((home / MODELS).glob(f"*/{layout.MODEL}")):
        stored = stored_settings_in(model.parent)
        if (stored and stored.run_id == key) or migrations.stand_in_for_run_id(model.parent) == key:
            return model.parent
    raise RefusalError(
        f"its {MODELS}/ lacks the run that --split-from names, and so its split. Restore it there."
    )


def _files_if_intact(folder: Path, files_id: str) -> tuple[Path, ...] | None:
    paths = tuple(sorted(folder.glob("[0-9]*")))
    return paths if identify_images(paths) == files_id else None


def _write_folder(folder: Path, files: Mapping[str, bytes], private: bool = False) -> None:
    folder.parent.mkdir(mode=0o700, exist_ok=True)
    safe = {"/".join(map(_safe_name, name.split("/"))): content for name, content in files.items()}
    write_whole_folder(folder, safe, private=private)


def _safe_name(name: str) -> str:
    """Return a name that can only mean an entry of the folder that it is put in."""
    return re.sub(r"^\.|[^\w.-]", "_", name)[:64] or "_"


class OwnFindings(Versioned):
    """A site's own head, as the content of its file, and its warnings about its own images.

    A held-out site has no head.
    """

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    head: bytes | None
    cautions: list[Caution]

    def store(self, home: Path, key: Arrays) -> None:
        """Keep them for the run that has these arrays: its model as the site was sent it."""
        write_file(_path_for(home / OWN_HEADS, key), self.model_dump_json().encode())


def _add_findings(files: dict[str, bytes], kept: bytes) -> None:
    own = OwnFindings.model_validate_json(kept)
    result = RunResult.model_validate_json(files[layout.RESULT])
    result.cautions = [*(result.cautions or ()), *own.cautions]
    files[layout.RESULT] = to_json(result)
    if own.head:
        files[layout.OWN_HEADS] = own.head


class OwnSplit(NamedTuple):
    """A site's images, the logits of its test if it has one, and the encoder that it allowed.

    The gallery takes the encoder from here, so that a delivered model cannot name another.
    """

    images: list[ListedImage]
    tests: list[TestLogits]
    encoder: EncoderSpec | None


def store_split(home: Path, model: Arrays, split: OwnSplit, figures: dict[str, Any]) -> None:
    """Keep the site's split and masked figures, for the run that has this model."""
    # Pydantic would refuse a file name that is not UTF-8.
    document = {
        "format_version": FORMAT_VERSION,
        "images": split.images,
        "figures": figures,
        "test": next((t._asdict() | {"logits": t.logits.tolist()} for t in split.tests), None),
        "encoder": _ENCODER.dump_python(split.encoder, by_alias=True),
    }
    write_file(_path_for(home / OWN_SPLITS, model), json.dumps(document, default=str).encode())


def split_of(home: Path, sent: Mapping[str, bytes]) -> OwnSplit | None:
    """Return what the site kept for a delivered run, unless it missed the test."""
    path = _path_for(home / OWN_SPLITS, _as_tested(sent))
    return _split_in(json.loads(path.read_bytes())) if path.exists() else None


def _split_in(document: dict[str, Any]) -> OwnSplit:
    test = document["test"]
    return OwnSplit(
        [ListedImage(*row) for row in document["images"]],
        [TestLogits(**test | {"logits": np.array(test["logits"])})] if test else [],
        _ENCODER.validate_python(document.get("encoder")),
    )


def _add_split(files: dict[str, bytes], kept: bytes) -> None:
    document, result = json.loads(kept), json.loads(files[layout.RESULT])
    images, tests, _ = _split_in(document)
    files[layout.SPLIT_LIST] = split_list(images, tests, _info_in(files))
    result["per_site"][result["copy_for"]] |= document.get("figures", {})
    files[layout.RESULT] = to_json(RunResult.model_validate(result))


def store_shared_head(home: Path, model: Arrays, head: Arrays) -> None:
    """Keep a FedQ model's head for the site's encoder, which the server may not be able to make."""
    write_file(_path_for(home / OWN_HEADS, model, SUFFIX), tensors_to_bytes(head))


def _add_shared_head(files: dict[str, bytes], kept: bytes) -> None:
    sent = files[layout.MODEL]
    model = tensors_to_bytes(safetensors.numpy.load(sent) | safetensors.numpy.load(kept))
    # A model that arrived damaged keeps the checksum that shows it.
    old, new = (hashlib.sha256(each).hexdigest().encode() for each in (sent, model))
    files |= {layout.MODEL: model, layout.MODEL_INFO: files[layout.MODEL_INFO].replace(old, new)}


def _info_in(files: Mapping[str, bytes]) -> ModelInfo:
    return TypeAdapter(ModelInfo).validate_json(files[layout.MODEL_INFO])


def _path_for(folder: Path, arrays: Arrays, suffix: str = ".json") -> Path:
    digest = hashlib.sha256()
    for name in sorted(arrays):
        digest.update(arrays[name].tobytes())
    return folder / f"{digest.hexdigest()[:32]}{suffix}"
