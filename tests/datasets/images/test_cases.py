"""Clips and volumes, whatever holds them."""

import sys
import tracemalloc

import nibabel
import numpy as np
import pytest
from PIL import Image
from pydicom import dcmread, uid

from fedsight.core.errors import InputError, MissingExtraError
from fedsight.datasets.images.decoding import content_digest, file_state, with_frames
from tests.datasets.images.test_dicom import bundled
from tests.support.volumes import dataset, write_clip, write_enhanced, write_nifti, write_series

VOLUME = np.random.default_rng(0).integers(0, 1000, (20, 24, 28)).astype(np.int16)
# Each frame has its own brightness on the left, and the same on the right.
CLIP = np.full((40, 32, 48, 3), 255, np.uint8)
CLIP[:, :, :24] = 4 * np.arange(40)[:, None, None, None]

CLIPS = {
    **{f"clip.{suffix}": {} for suffix in ("gif", "tif", "png", "dcm", "mp4", "avi")},
    "streamed.mp4": {"movflags": "faststart"},
    "mjpeg.avi": {"codec": "mjpeg"},
    "mpeg4.avi": {"codec": "mpeg4"},
}


def frames(path, most=16):
    return np.stack(with_frames(path, np.asarray, most))


@pytest.mark.parametrize("spacing", [(5, 1, 1), (1, 1, 1), (0.7, 4.4, 1.1)])
@pytest.mark.parametrize(
    ("order", "flips"), [((0, 1, 2), (0,)), ((2, 0, 1), (1,)), ((1, 2, 0), (0, 2))]
)
def test_a_volume_gives_the_same_frames_however_it_is_stored(tmp_path, spacing, order, flips):
    expected = frames(write_nifti(tmp_path / "plain.nii", VOLUME, spacing))
    stored = VOLUME, spacing, order, flips
    for path in (
        write_nifti(tmp_path / "packed.nii.gz", *stored),
        write_nifti(tmp_path / "second.nii", *stored, nibabel.Nifti2Image),
        write_series(tmp_path / "series", *stored, WindowCenter=50, WindowWidth=100),
        write_enhanced(tmp_path / "enhanced.dcm", *stored),
        write_enhanced(tmp_path / "rle.dcm", *stored, uid.RLELossless),
    ):
        assert np.array_equal(frames(path), expected), path.name


@pytest.mark.parametrize(
    ("spacing", "view"),
    [
        ((1, 1, 1), VOLUME[::-1]),
        ((1, 3, 1), VOLUME[::-1].transpose(1, 0, 2)),
        ((1, 1, 3), VOLUME[::-1].transpose(2, 0, 1)),
    ],
    ids=["axial", "coronal", "sagittal"],
)
def test_slices_face_as_in_a_viewer_and_share_one_scale(tmp_path, spacing, view):
    shown = frames(write_nifti(tmp_path / "scan.nii", VOLUME, spacing), most=64)
    assert np.abs(shown[..., 0] - view * 255.0 / 999).max() < 1.5


def test_the_times_of_each_slice_are_frames_too(tmp_path):
    later = VOLUME // 2
    both = nibabel.Nifti1Image(np.stack([VOLUME.T, later.T], -1), np.diag([-1, -1, 5, 1]))
    both.to_filename(tmp_path / "cine.nii.gz")
    for volume in (VOLUME, later):
        series = write_series(tmp_path / "cine", volume, SeriesInstanceUID="1.2")
    shown = frames(series, most=40)
    assert np.array_equal(shown, frames(tmp_path / "cine.nii.gz", most=40))
    dim, bright = np.sort([shown[::2], shown[1::2]], axis=0)
    assert np.abs(bright / 2 - dim).max() < 1.5
    for most in (10, 20):  # Their steps are whole numbers of slices.
        assert 0.3 <= (frames(series, most).max(axis=(1, 2, 3)) > 200).mean() <= 0.7


def test_ct_has_its_windows_whatever_else_the_volume_holds(tmp_path):
    units = np.full((4, 16, 16), -1000, np.int16)
    units[:, 4:] = 40
    tags = {"Modality": "CT", "RescaleIntercept": -1024, "RescaleSlope": 1}
    shown = frames(write_series(tmp_path / "ct", (units + 1024).astype(np.uint16), **tags))
    assert shown[0, [0, 4], 0].tolist() == [[60, 0, 0], [236, 128, 76]]
    assert np.array_equal(frames(write_nifti(tmp_path / "ct.nii", units)), shown)
    units[:, 12:] = 3000
    assert np.array_equal(frames(write_nifti(tmp_path / "ct.nii", units))[:, :12], shown[:, :12])


def test_blank_frames_are_left_out_unless_all_are(tmp_path):
    padded = np.pad(VOLUME[:6].astype(np.float32), [(3, 2), (0, 0), (0, 0)])
    padded[0] = np.nan
    expected = frames(write_nifti(tmp_path / "bare.nii", VOLUME[:6]))
    assert np.array_equal(frames(write_nifti(tmp_path / "padded.nii", padded)), expected)
    assert len(frames(write_nifti(tmp_path / "blank.nii", 0 * VOLUME))) == 1


@pytest.mark.parametrize("name", CLIPS)
def test_a_clip_gives_evenly_spread_frames(tmp_path, name):
    path = write_clip(tmp_path / name, CLIP, **CLIPS[name])
    for most, numbers in ((1, [20]), (4, [5, 15, 25, 35]), (64, range(40))):
        assert np.abs(frames(path, most)[:, 8, 8, 1] - 4.0 * np.array(numbers)).max() <= 2


def test_a_video_is_turned_upright(tmp_path):
    shown = frames(write_clip(tmp_path / "phone.mp4", CLIP, rotation=90), most=1)[0]
    assert np.abs(shown - np.rot90(CLIP[20]).astype(int)).mean() < 3


def test_a_deep_stack_has_one_scale(tmp_path):
    first, *others = (Image.fromarray(plane.astype(np.uint16)) for plane in VOLUME)
    first.save(tmp_path / "stack.tif", save_all=True, append_images=others)
    assert np.abs(frames(tmp_path / "stack.tif", 20)[..., 0] - VOLUME * 255.0 / 999).max() < 1.5


@pytest.mark.parametrize("name", ["examples_ybr_color.dcm", "SC_rgb_rle_2frame.dcm"])
def test_compressed_frames_are_pydicoms(name):
    assert np.array_equal(frames(bundled(name), 64), dcmread(bundled(name)).pixel_array)


def test_a_large_deflated_file_is_read(tmp_path):
    volume, syntax = np.tile(VOLUME, (1, 3, 3)), uid.DeflatedExplicitVRLittleEndian
    expected = frames(write_nifti(tmp_path / "scan.nii", volume))
    assert np.array_equal(
        frames(write_enhanced(tmp_path / "a.dcm", volume, syntax=syntax)), expected
    )


def every_format(folder):
    yield from (write_clip(folder / name, CLIP, **options) for name, options in CLIPS.items())
    yield from (write_nifti(folder / name, VOLUME) for name in ("scan.nii", "scan.nii.gz"))
    yield write_enhanced(folder / "scan.dcm", VOLUME)
    yield write_enhanced(folder / "rle.dcm", VOLUME, syntax=uid.RLELossless)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("share", [0.1, 0.6, 0.93])
def test_a_file_that_is_cut_off_is_named(tmp_path, share):
    for path in every_format(tmp_path):
        content = path.read_bytes()
        path.write_bytes(content[: int(share * len(content))])
        with pytest.raises(InputError, match=f"Cannot read .*{path.name}"):
            frames(path, most=1)


@pytest.mark.parametrize("kept", [0, 150, 400, -100])
def test_a_series_names_its_damaged_slice_though_that_is_not_needed(tmp_path, kept):
    series = write_series(tmp_path / "series", VOLUME)
    (series / "IM003.dcm").write_bytes((series / "IM003").read_bytes()[:kept])
    (series / "IM003").unlink()
    with pytest.raises(InputError, match="series: its slice IM003"):
        frames(series, most=1)


def test_a_series_passes_over_its_overview_and_its_report(tmp_path):
    series = write_series(tmp_path / "series", VOLUME, SeriesInstanceUID="1.2")
    expected = frames(series)
    write_series(series, VOLUME[:, :, :1], order=(2, 0, 1), SeriesInstanceUID="1.2")
    report = dataset(SOPClassUID=uid.BasicTextSRStorage, SOPInstanceUID="1.3")
    report.save_as(series / "report.dcm", implicit_vr=True, enforce_file_format=True)
    assert np.array_equal(frames(series), expected)


def test_a_series_is_known_by_its_slices_and_not_their_names(tmp_path):
    series = write_series(tmp_path / "series", VOLUME)
    digest = content_digest(series)
    (series / "IM000").rename(series / "other")
    (series / "notes.txt").write_text("Seen.")
    assert content_digest(series) == digest
    state = file_state(series)
    (series / "other").write_bytes((series / "other").read_bytes() + b"\0\0")
    assert file_state(series) != state
    assert content_digest(series) != digest


def test_a_volume_of_a_gigabyte_is_never_in_memory_and_a_vast_one_is_refused(tmp_path):
    def empty(*shape):
        header = nibabel.Nifti1Header()
        header.set_data_shape(shape)
        header.set_data_offset(352)
        with (tmp_path / "large.nii").open("wb") as file:
            header.write_to(file)
            file.truncate(352 + 2**30)  # It takes no room on the disk.
        return tmp_path / "large.nii"

    tracemalloc.start()
    try:
        frames(empty(512, 512, 1024))
        assert tracemalloc.get_traced_memory()[1] < 10**8
    finally:
        tracemalloc.stop()
    with pytest.raises(InputError, match="limit of 2,000,000,000 voxels"):
        frames(empty(2000, 2000, 2000))


def test_a_small_animation_of_vast_frames_is_refused_undecoded(tmp_path):
    content = write_clip(tmp_path / "a.gif", CLIP).read_bytes()
    (tmp_path / "a.gif").write_bytes(content[:6] + 2 * (8000).to_bytes(2, "little") + content[10:])
    with pytest.raises(InputError, match="limit of 2,000,000,000 pixels"):
        frames(tmp_path / "a.gif")


@pytest.mark.parametrize(("module", "extra"), [("nibabel", "nifti"), ("av", "video")])
def test_a_missing_extra_is_named(tmp_path, monkeypatch, module, extra):
    paths = {
        "av": write_clip(tmp_path / "a.mp4", CLIP),
        "nibabel": write_nifti(tmp_path / "a.nii", VOLUME),
    }
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(MissingExtraError, match=rf"fedsight\[{extra}\]"):
        frames(paths[module])


def test_with_no_frames_an_animation_is_its_first_picture_and_other_cases_are_refused(tmp_path):
    for path in (*every_format(tmp_path), write_series(tmp_path / "series", VOLUME)):
        if path.suffix in (".gif", ".png"):
            assert np.array_equal(frames(path, most=0), CLIP[:1])
        else:
            with pytest.raises(InputError, match="only still images are read"):
                frames(path, most=0)
