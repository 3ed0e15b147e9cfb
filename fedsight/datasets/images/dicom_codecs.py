"""Decompressing DICOM's pixels. Import this only once pydicom is known to be installed.

On a damaged file GDCM may abort or crash, and take its process along. It therefore runs in helper
processes, which serve one file after another and end when their input closes.
"""

import atexit
import io
import os
import pickle
import subprocess
import sys
from contextlib import suppress
from typing import Any

from PIL import JpegImagePlugin
from pydicom import Dataset, uid
from pydicom.encaps import get_frame
from pydicom.pixels.decoders.base import get_decoder
from pydicom.pixels.utils import as_pixel_options

from fedsight.core.errors import MissingExtraError
from fedsight.datasets.images.pixels import Pixels

# The decoders that raise an exception on any bad input.
_SAFE_PLUGINS = ("pillow", "pydicom")
_NEED_GDCM = {uid.JPEGLossless, uid.JPEGLosslessSV1, *uid.JPEGLSTransferSyntaxes}

_idle: list[subprocess.Popen[bytes]] = []


def stored_values(scan: Dataset) -> Pixels:
    """Return the values in a file, with any colours other than a palette's in RGB."""
    syntax = scan.file_meta.TransferSyntaxUID
    refusal = ValueError(
        f'its "{syntax.name}" pixels are damaged, or in a form that fedsight cannot decode; '
        "export the scan without compression"
    )
    try:
        decoder = get_decoder(syntax)
    except NotImplementedError:
        raise refusal from None
    if decoder.is_native:
        return decoder.as_array(scan)[0]
    is_rgb = _settle_jpeg_colours(scan)
    for plugin in set(_SAFE_PLUGINS) & set(decoder.available_plugins):
        with suppress(RuntimeError):
            return decoder.as_array(scan, decoding_plugin=plugin, raw=is_rgb)[0]
    # pydicom keeps 12-bit JPEG from GDCM, which tells the kinds of JPEG apart by their own bytes.
    is_12_bit = syntax == uid.JPEGExtended12Bit and scan.BitsStored > 8
    offered_as = uid.JPEGLossless if is_12_bit else syntax
    if offered_as in _NEED_GDCM and not get_decoder(offered_as).is_available:
        raise MissingExtraError(
            f'Reading DICOM that is compressed as "{syntax.name}" needs python-gdcm. '
            "Install it with: pip install 'fedsight[dicom]'"
        )
    options = as_pixel_options(scan, pixel_keyword="PixelData")
    if (values := _ask_helper(offered_as, scan.PixelData, options)) is None:
        raise refusal
    return values


def _settle_jpeg_colours(scan: Dataset) -> bool:
    """Believe a colour JPEG rather than its tag, and tell whether Pillow will give RGB already.

    pydicom heeds a JFIF marker and the components' names, but not these two signs.
    """
    syntax = scan.file_meta.TransferSyntaxUID
    if scan.SamplesPerPixel != 3 or syntax not in (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit):
        return False
    try:
        frame = get_frame(scan.PixelData, 0, number_of_frames=1)
        jpeg = JpegImagePlugin.JpegImageFile(io.BytesIO(frame))
    except (OSError, SyntaxError):  # The decoders will judge it.
        return False
    # Red, green and blue are never stored at different resolutions.
    if len({(across, down) for _, across, down, _ in jpeg.layer}) > 1:
        scan.PhotometricInterpretation = "YBR_FULL_422"
    return "adobe_transform" in jpeg.info


def _ask_helper(syntax: str, data: bytes, options: dict[str, Any]) -> Pixels | None:
    helper = _take_helper()
    assert helper.stdin
    assert helper.stdout
    values: Pixels | None = None
    try:
        with suppress(EOFError, OSError, pickle.UnpicklingError):  # It has crashed.
            pickle.dump((syntax, data, options), helper.stdin)
            helper.stdin.flush()
            values = pickle.load(helper.stdout)
    finally:
        # A bad file may have damaged the helper's memory without crashing it.
        if values is None:
            _end(helper)
        else:
            _idle.append(helper)
    return values


def _take_helper() -> subprocess.Popen[bytes]:
    with suppress(IndexError):
        while (helper := _idle.pop()).poll() is not None:
            _end(helper)
        return helper
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        # Flower and Ray put the app on the path after Python has started.
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
    )


def _end(helper: subprocess.Popen[bytes]) -> None:
    with suppress(OSError), helper:
        helper.kill()


@atexit.register
def _end_idle_helpers() -> None:
    while _idle:
        _end(_idle.pop())


def _serve() -> None:
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A core dump would hold a patient's scan.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # The codecs print.
    while sys.stdin.buffer.peek():  # type: ignore[union-attr]
        syntax, data, options = pickle.load(sys.stdin.buffer)
        pickle.dump(get_decoder(syntax).as_array(data, **options)[0], replies)
        replies.flush()


if __name__ == "__main__":
    _serve()
