"""The checks of `fedsight doctor`: of a machine, and of the kit that it is to run from.

The output is meant for bug reports. So no line names a person, a machine or an image, and the
errors that could, such as those of the data, are shown only on request.
"""

import logging
import platform
import re
import shlex
import shutil
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import version
from pathlib import Path

import psutil

from fedsight.config import Device, Precision
from fedsight.config.defaults import MODELS
from fedsight.config.site_file import FILE_NAME, PartnerFile, read_partner_file
from fedsight.core.cache import GIGABYTE, Cache
from fedsight.core.errors import (
    FedsightError,
    InputError,
    MissingExtraError,
    RunError,
    explained,
    first_line,
)
from fedsight.core.files import cache_folder
from fedsight.core.progress import show
from fedsight.datasets.images.inspection import find_unreadable
from fedsight.datasets.own_images import list_own_images
from fedsight.deployment import kits
from fedsight.deployment.credentials import read_certificate, renewal_command
from fedsight.models.memory import memory_guard
from fedsight.runtime.flower_version import require_current_flower
from fedsight.runtime.resources import usable_cores

_LIBRARIES = ("fedsight", "flwr", "torch", "torchvision", "timm", "transformers", "numpy", "pillow")
_LEAST_MEMORY, _LEAST_DISK = 2 * GIGABYTE, GIGABYTE
_IMAGES_TRIED, _SECONDS_FOR_IMAGES = 100, 15
# Several times the relative error that rounding gives. A faulty kernel's is near 1.
_TOLERANCES = {"fp32": 0.005, "fp16": 0.02, "bf16": 0.06}
_DETAILS = "Add --details to see why. That may name your files, so keep it out of a bug report."
# In the order in which they can fail, with what it means that one has not.
_STEPS_OF_JOINING = {
    "Connection": "The server answers.",
    "Certificate": "The server's is valid, and signed by the kit's authority.",
    "Clock": "It is near enough to the server's.",
    "Key": "The server accepts this site's.",
}
# Not the tail of a web address, and not what follows KIT.
_PATH = re.compile(r"""(?<![\w:/])/[^\s"'`)]*[^\s"'`).,:]""")


def diagnose(kit: Path | None, device: Device | None, precision: Precision, details: bool) -> None:
    """Print a line for each check, and fail after the last if any did."""
    report = _Report(kit, details)
    with _without_logs():
        report.check("Versions", _versions)
        report.check("Flower", _flower)
        report.check("Memory", _memory)
        report.check("Disk", _disk)
        report.check("Cache", _cache)
        report.check("Models", _models)
        if kit and (kit / kits.FederationFile.FILE_NAME).is_file():
            _check_server(report, kit)
        elif kit:
            sites_device = _check_site(report, kit)
            device = device or sites_device
        _check_device(report, device or "auto", precision)
    if report.failures:
        is_input = any(isinstance(error, InputError) for error in report.failures.values())
        raise (InputError if is_input else RunError)(f"Failed: {', '.join(report.failures)}.")
    show("All checks passed.")


@dataclass
class _Report:
    """Runs checks, so that one which fails does not keep the others from running."""

    kit: Path | None
    details: bool
    failures: dict[str, FedsightError] = field(default_factory=dict)

    def check(self, name: str, find: Callable[[], str]) -> bool:
        """Print what `find` returns, or why it fails, and tell whether it passed."""
        try:
            with memory_guard():
                found = find()
        except Exception as error:  # A broken installation can fail in any way.
            self.fail(name, error)
            return False
        self.line(name, "ok", found)
        return True

    def fail(self, name: str, error: Exception) -> None:
        self.failures[name] = explained(error) or RunError(
            f"{type(error).__name__}: {first_line(error)}. Install fedsight again in a new virtual "
            f"environment, and report this if it stays. {_DETAILS}"
        )
        self.line(name, "FAILED", self._without_paths(str(self.failures[name])))
        if self.details:
            is_ours = isinstance(cause := error.__cause__ or error, FedsightError)
            for line in [str(cause)] if is_ours else traceback.format_exception(cause):
                print(line.rstrip())

    def skip(self, *names: str, needs: str) -> None:
        for name in names:
            self.line(name, "skipped", f"It needs {needs}.")

    def line(self, name: str, status: str, text: str) -> None:
        show(f"{name:<12} {status:<8} {text}")

    def _without_paths(self, text: str) -> str:
        if self.kit:
            text = text.replace(shlex.quote(str(self.kit)), "KIT").replace(str(self.kit), "KIT")
        # These two first, since a person's name in them may have spaces.
        for folder in (sys.prefix, Path.home()):
            text = text.replace(f"{folder}/", "/folder/")
        return _PATH.sub("PATH", text)


@contextmanager
def _without_logs() -> Iterator[None]:
    """Silence the logs and the warnings, which name files."""
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)


# The machine


def _versions() -> str:
    python = f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"
    return ", ".join([*(f"{name} {version(name)}" for name in _LIBRARIES), python])


def _flower() -> str:
    require_current_flower("fedsight run")
    return "Every command works with this release."


def _memory() -> str:
    memory = psutil.virtual_memory()
    found = f"{_size(memory.available)} of {_size(memory.total)} are free."
    if memory.available < _LEAST_MEMORY:
        raise RunError(f"{found} Close other programs until {_size(_LEAST_MEMORY)} are.")
    return found


def _disk() -> str:
    found = []
    for purpose, folder, fix in (
        ("the cache", cache_folder(), "set FEDSIGHT_CACHE to a folder on another disk"),
        ("temporary files", Path(tempfile.gettempdir()), "set TMPDIR to a folder on another disk"),
        ("run folders", Path.cwd(), "work in a folder on another disk"),
    ):
        free = shutil.disk_usage(next(filter(Path.exists, (folder, *folder.parents)))).free
        if free < _LEAST_DISK:
            raise RunError(f"Only {_size(free)} are free for {purpose}. Free more, or {fix}.")
        found.append(f"{_size(free)} for {purpose}")
    return f"Free: {', '.join(found)}."


def _cache() -> str:
    cache, entry = Cache.default(), {b"doctor": str(time.time_ns()).encode()}
    cache.put(entry)
    if cache.get(list(entry)) != entry and cache.max_bytes:
        raise InputError(
            "It cannot be written. Run `fedsight cache --clear`, or set FEDSIGHT_CACHE to a "
            "writable folder."
        )
    return f"It holds {_size(cache.usage()[1])} of at most {_size(cache.max_bytes)}."


def _models() -> str:
    from huggingface_hub import try_to_load_from_cache

    defaults = dict.fromkeys(MODELS.values())
    if absent := [name for name in defaults if not try_to_load_from_cache(name, "config.json")]:
        return f"These are downloaded when a run first needs them: {', '.join(absent)}."
    return "The default models are downloaded."


def _size(count: int) -> str:
    return f"{count / GIGABYTE:,.1f} GB"


# The device. Its imports are inside the checks, since they are what a broken installation breaks.


def _check_device(report: _Report, wanted: Device, precision: Precision) -> None:
    works = report.check("Device", partial(_device, wanted))
    if works and report.check("Precision", partial(_precision, wanted, precision)):
        report.check("Encoding", partial(_steps, wanted, precision, trains=False))
        report.check("Training", partial(_steps, wanted, precision, trains=True))
    else:
        report.skip("Encoding", "Training", needs="a device and a precision that work")


def _device(wanted: Device) -> str:
    import torch

    from fedsight.models.device import choose_device

    # A run would pass over a GPU that cannot compute, but here that is the thing to report.
    device = choose_device("cuda" if wanted == "auto" and torch.cuda.is_available() else wanted)
    cpu = f"CPU ({torch.backends.cpu.get_cpu_capability()}), usable cores: {usable_cores()}"
    if device.type == "cpu" and wanted == "auto" and shutil.which("nvidia-smi"):
        return f"{cpu}. If this machine has a GPU, --device cuda says why it is not used."
    if device.type != "cuda":
        return f"{cpu}." if device.type == "cpu" else f"MPS. {cpu}."
    (major, minor), (free, total) = torch.cuda.get_device_capability(), torch.cuda.mem_get_info()
    return (
        f"CUDA {torch.version.cuda} on {torch.cuda.get_device_name()} (compute capability "
        f"{major}.{minor}), with {_size(free)} of {_size(total)} free. {cpu}."
    )


def _precision(wanted: Device, precision: Precision) -> str:
    from fedsight.models.device import choose_device, name_of_arithmetic

    return name_of_arithmetic(precision, choose_device(wanted))


def _steps(wanted: Device, precision: Precision, trains: bool) -> str:
    from fedsight.models.device import choose_device
    from fedsight.training import self_test

    work = self_test.update if trains else self_test.features
    measured = self_test.measure(work, choose_device(wanted), precision)
    name = _precision(wanted, precision)
    found = f"{'The steps' if trains else 'Features'} differ from plain fp32 on the CPU by"
    if not measured.error <= _TOLERANCES[name]:  # It may be NaN.
        fix = "Update PyTorch and any GPU driver" if name == "fp32" else "Use --precision fp32"
        raise RunError(
            f"{found} {measured.error:.1%}, where {name} explains at most "
            f"{_TOLERANCES[name]:.1%}. {fix}, or try another --device."
        )
    return f"{measured.images_a_second:,.1f} images a second. {found} {measured.error:.3%}."


# The kits


def _check_server(report: _Report, kit: Path) -> None:
    def nginx() -> str:
        from fedsight.deployment.proxy import find_nginx

        find_nginx()
        return "It is installed."

    report.check("Kit", lambda: f"A server's. Sites: {len(kits.read_members(kit))}.")
    renewal = f"renew it with: {renewal_command(kit)}"
    report.check("Certificate", partial(_certificate, kit / kits.SERVER_IDENTITY, renewal))
    report.check("nginx", nginx)


def _check_site(report: _Report, kit: Path) -> Device | None:
    """Return the device that the site has chosen, if its file can be read."""
    file = None
    if report.check("Site file", partial(_site_file, kit)):
        file = read_partner_file(kit / FILE_NAME)
        report.check("Data", partial(_data, file))
    else:
        report.skip("Data", needs="the site's file")
    _check_connection(report, kit)
    return file.device if file else None


def _site_file(kit: Path) -> str:
    kits.ServerAddress.read(kit)  # It says what a kit is, if this is another folder.
    try:
        read_partner_file(kit / FILE_NAME)
    except InputError as error:  # A wrong value is quoted, and may be a name.
        raise InputError(re.sub(" cannot be .*: ", " is wrong: ", str(error))) from error
    return "Its keys and values are valid."


def _data(file: PartnerFile) -> str:
    """List the images as `join` does, and decode some from all over the list."""
    deadline, tried = time.monotonic() + _SECONDS_FOR_IMAGES, 0
    failures: list[str] = []
    try:
        paths = [entry.path for entry in list_own_images(file).entries]
        for path in paths[:: -(-len(paths) // _IMAGES_TRIED)]:
            failures += find_unreadable([path]).values()
            tried += 1
            if time.monotonic() > deadline:
                break
    except Exception as error:  # Its words may name an image, a class or a patient.
        extra = isinstance(error, MissingExtraError) and re.search("pip install .*", str(error))
        raise InputError(
            f"A library that reads these images is missing. Run: {extra[0]}"
            if extra
            else f"The images {'cannot be listed' if file.data.exists() else 'are not there'}. Set "
            f"data in {FILE_NAME} to a manifest, or to a folder with a folder for each class. "
            f"{_DETAILS}"
        ) from error
    found = f"{len(paths):,} images, of which {tried} were tried."
    if failures:
        raise InputError(
            f"{found} Unreadable: {len(failures)}. `fedsight check KIT` names all such files. "
            "Replace or remove them."
        ) from InputError(" ".join(failures))
    return found


def _check_connection(report: _Report, kit: Path) -> None:
    """Ask the server once whether it would admit the site, which does not disturb a `join`."""

    def keys() -> str:
        from fedsight.deployment.connection_check import ConnectionCheck

        ConnectionCheck(kit, hides_hosts=True)
        return _certificate(kit / kits.CA_CERTIFICATE, "ask the server's operator for a new kit.")

    steps = list(_STEPS_OF_JOINING)
    if not report.check("Kit", keys):
        report.skip(*steps, needs="a whole kit")
        return
    from fedsight.deployment.connection_check import Cause, ConnectionCheck

    problem = ConnectionCheck(kit, hides_hosts=True).find_problem()
    stages = {Cause.UNTRUSTED: "Certificate", Cause.CLOCK: "Clock", Cause.UNKNOWN_KEY: "Key"}
    passed = steps.index(stages.get(problem.cause, "Connection")) if problem else len(steps)
    for step in steps[:passed]:
        report.line(step, "ok", _STEPS_OF_JOINING[step])
    if problem:
        report.fail(steps[passed], RunError(problem.message))
        report.skip(*steps[passed + 1 :], needs=f"the {steps[passed].lower()}")


def _certificate(path: Path, fix: str) -> str:
    certificate, now = read_certificate(path), datetime.now(UTC)
    start, end = certificate.not_valid_before_utc, certificate.not_valid_after_utc
    found = f"{path.name} is valid from {start:%Y-%m-%d} to {end:%Y-%m-%d}."
    if not start <= now <= end:
        raise InputError(
            f"{found} This machine's clock says {now:%Y-%m-%d}. If that is right, {fix}"
        )
    return found
