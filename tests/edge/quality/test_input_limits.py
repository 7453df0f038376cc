import cv2
import numpy as np
import pytest

from edge.quality.input_limits import InputLimits, SizeRange, infer_color_mode, measure_chroma

COLOR = np.random.default_rng(0).integers(0, 256, (256, 256, 3), np.uint8)
GRAY = cv2.cvtColor(COLOR, cv2.COLOR_BGR2GRAY)


def make_limits(color_mode="any"):
    return InputLimits([SizeRange.from_sizes([(256, 256)])], color_mode, (256, 256))


@pytest.mark.parametrize("size", [(256, 128), (192, 256), (128, 128), (8, 8), (2448, 2048)])
def test_size_far_outside_range_is_reported_with_actual_and_expected_values(size):
    assert make_limits().find_size_violation(size) == (
        f"frame size {size[0]}x{size[1]}, expected width 204 to 320, height 204 to 320 and "
        "aspect ratio 0.91 to 1.10"
    )


def test_aspect_ratio_is_checked_when_both_sides_are_in_range():
    assert make_limits().find_size_violation((300, 220))
    assert make_limits().find_size_violation((300, 290)) is None


@pytest.mark.parametrize("seed", range(5))
def test_range_from_variable_sizes_contains_unseen_sizes(seed):
    sizes = np.random.default_rng(seed).integers((100, 220), (620, 400), (1100, 2)).tolist()
    size_range = SizeRange.from_sizes(sizes[:100])
    assert all(size_range.contains(*size) for size in sizes[100:])


def test_single_outlier_does_not_widen_limits():
    assert not SizeRange.from_sizes([(256, 256)] * 500 + [(2448, 2048)]).contains(512, 512)
    assert infer_color_mode([40] * 500 + [0]) == "color"


def test_gray_frame_in_any_layout_violates_color_limits():
    three_channels = cv2.cvtColor(GRAY, cv2.COLOR_GRAY2BGR)
    webp = cv2.imencode(".webp", three_channels, [cv2.IMWRITE_WEBP_QUALITY, 80])[1]
    layouts = [GRAY, GRAY[..., None], three_channels, cv2.cvtColor(GRAY, cv2.COLOR_GRAY2BGRA)]
    for image in (*layouts, three_channels.astype(np.uint16) * 257, cv2.imdecode(webp, 1)):
        assert make_limits("color").find_violation(image) == "gray frame, expected color"
        assert make_limits("gray").find_violation(image) is None


def test_color_frame_violates_only_gray_limits():
    for image in (COLOR, COLOR[..., ::-1], COLOR.astype(np.uint16) * 257):
        assert make_limits("gray").find_violation(image) == "color frame, expected gray"
        assert make_limits("color").find_violation(image) is None
        assert make_limits("any").find_violation(image) is None


def test_color_mode_is_inferred_from_pixels_not_channel_count():
    gray, color = measure_chroma(cv2.cvtColor(GRAY, cv2.COLOR_GRAY2BGR)), measure_chroma(COLOR)
    assert infer_color_mode([gray] * 9) == "gray"
    assert infer_color_mode([color] * 9) == "color"
    assert infer_color_mode([gray, color] * 9) == "any"
    assert infer_color_mode([3, 4] * 9) == "any"
