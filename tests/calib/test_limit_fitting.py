import pytest

from calib.calibration.image_statistics import SampleStatistics
from calib.calibration.input_limits import describe_input_limits, fit_input_limits
from edge import InputError
from edge.core.image_statistics import ImageStatistics


def make_images(size_wh, chroma, count=10, blank=False):
    return [SampleStatistics(None, ImageStatistics(*[0] * 7, blank), 0, size_wh, chroma)] * count


COLOR, GRAY = make_images((256, 256), 40), make_images((1280, 1024), 0)


def test_mono_bundle_accepts_any_color_mode_and_line_image_sizes():
    limits = fit_input_limits(COLOR, GRAY, None, channels=1)
    assert (limits.color_mode, limits.typical_size_wh) == ("any", (1280, 1024))
    accepted = [not limits.find_size_violation(s) for s in ((256, 256), (640, 640), (1280, 1024))]
    assert accepted == [True, False, True]


def test_gray_line_images_with_color_dataset_are_refused():
    with pytest.raises(InputError, match="add --mono"):
        fit_input_limits(COLOR, GRAY, None, channels=3)


def test_blank_images_do_not_admit_gray_frames():
    images = COLOR + make_images((256, 256), 0, blank=True)
    assert fit_input_limits(images, [], None, channels=3).color_mode == "color"


def test_dataset_outliers_are_reported():
    images = COLOR * 50 + GRAY[:1]
    (note,) = describe_input_limits(fit_input_limits(images, [], None, channels=3), images)
    assert note.startswith("1 images") and "1280x1024" in note
