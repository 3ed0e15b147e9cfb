"""One volume or clip in each of the formats that hold it. Volumes are (up, back, left) arrays."""

import zlib

import av
import nibabel
import numpy as np
from PIL import Image
from pydicom import Dataset, uid

from fedsight.core.seeds import derive_generator
from tests.support.images import CLASSES, draw

THICK = (5.0, 1.0, 1.0)
# Where the array's axes lead, in DICOM's coordinates.
_AXES = np.eye(3)[::-1]


def _stored(volume, spacing, order, flips):
    """Return the same volume with its axes in another order or direction, and their steps."""
    signs = np.array([-1 if axis in flips else 1 for axis in range(3)])
    steps = _AXES * (signs * spacing)[:, None]
    return np.flip(volume, flips).transpose(order), steps[list(order)]


def write_nifti(path, volume, spacing=THICK, order=(0, 1, 2), flips=(), kind=nibabel.Nifti1Image):
    planes, steps = _stored(volume, spacing, order, flips)
    affine = np.eye(4)
    affine[:3, :3] = (steps * [-1, -1, 1])[::-1].T
    path.parent.mkdir(parents=True, exist_ok=True)
    kind(planes.T, affine).to_filename(path)
    return path


def _uid(pixels, *more):
    """Splits follow the files' contents, so a random identifier would make a test a lottery."""
    return uid.generate_uid(entropy_srcs=[str(zlib.crc32(pixels.tobytes())), *map(str, more)])


def dataset(pixels=None, photometric="MONOCHROME2", **tags):
    scan = Dataset()
    if pixels is not None:
        scan.SOPClassUID = uid.MRImageStorage
        scan.set_pixel_data(np.ascontiguousarray(pixels), photometric, 8 * pixels.itemsize)
        scan.SOPInstanceUID = _uid(pixels)
    scan.update(tags)
    return scan


def _slices(volume, spacing, order, flips):
    """Yield the slices in a random order, each with its position, orientation and spacing."""
    planes, (normal, down, across) = _stored(volume, spacing, order, flips)
    sizes = np.linalg.norm([down, across], axis=1).round(6)
    orientation = np.round([*across / sizes[1], *down / sizes[0]]).tolist()
    for index in np.random.default_rng(0).permutation(len(planes)):
        yield planes[index], (index * normal).round(4).tolist(), orientation, sizes.tolist()


def write_series(folder, volume, spacing=THICK, order=(0, 1, 2), flips=(), **tags):
    """Write files whose names and numbers say nothing of their order."""
    folder.mkdir(parents=True, exist_ok=True)
    first = len(list(folder.iterdir()))
    series = _uid(volume, folder.name, first)
    slices = _slices(volume, spacing, order, flips)
    for number, (plane, position, orientation, sizes) in enumerate(slices, first):
        scan = dataset(plane, SeriesInstanceUID=series, Modality="MR", InstanceNumber=number)
        scan.ImagePositionPatient, scan.ImageOrientationPatient = position, orientation
        scan.update({"PixelSpacing": sizes, "SOPInstanceUID": _uid(plane, series, number), **tags})
        scan.save_as(folder / f"IM{number:03}", enforce_file_format=True)
    return folder


def write_enhanced(path, volume, spacing=THICK, order=(0, 1, 2), flips=(), syntax=None, **tags):
    planes, positions, orientations, sizes = zip(
        *_slices(volume, spacing, order, flips), strict=True
    )
    shared = dataset(
        PlaneOrientationSequence=[dataset(ImageOrientationPatient=orientations[0])],
        PixelMeasuresSequence=[dataset(PixelSpacing=sizes[0])],
    )
    scan = dataset(np.stack(planes), SharedFunctionalGroupsSequence=[shared], **tags)
    scan.PerFrameFunctionalGroupsSequence = [
        dataset(PlanePositionSequence=[dataset(ImagePositionPatient=at)]) for at in positions
    ]
    if syntax == uid.RLELossless:
        scan.compress(syntax)
    elif syntax:
        scan.file_meta.TransferSyntaxUID = syntax
    path.parent.mkdir(parents=True, exist_ok=True)
    scan.save_as(path, enforce_file_format=True)
    return path


def write_clip(path, frames, codec="libx264", rotation=0, **options):
    """Write (n, h, w, 3) bytes in the format that the suffix names."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".dcm":
        dataset(frames, "RGB", Modality="US").save_as(path, enforce_file_format=True)
    elif path.suffix in (".mp4", ".avi"):
        with av.open(path, "w", container_options=options) as container:
            stream = container.add_stream(codec, 25, {"g": "12", "qmax": "4", "sc_threshold": "0"})
            stream.height, stream.width = frames.shape[1:3]
            stream.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
            if rotation:
                stream.set_display_rotation(rotation)
            for frame in frames:
                container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
            container.mux(stream.encode())
    else:
        first, *others = map(Image.fromarray, frames)
        first.save(path, save_all=True, append_images=others)
    return path


def write_cases(root, per_class_by_site):
    """Write sites whose cases differ in format and length, and show their class in few frames."""
    for site, per_class in per_class_by_site.items():
        generator = derive_generator(0, site)
        for name, number in ((name, n) for name in CLASSES for n in range(per_class)):
            frames = generator.normal(200, 12, (3 + number % 3, 32, 32, 3)).clip(0, 255)
            frames[:2] = [draw(name, generator, 200) for _ in range(2)]
            volume, path = (8 * frames[..., 0]).astype(np.int16), root / site / name / f"{number}"
            if number % 4 == 0:
                write_series(path, volume, PatientID=f"{name}-{number}")
            elif number % 4 == 1:
                write_nifti(path.with_suffix(".nii.gz"), volume)
            elif number % 4 == 2:
                write_clip(path.with_suffix(".mp4"), frames.astype(np.uint8))
            else:
                draw(name, generator, 200).save(path.with_suffix(".png"))
    return root
