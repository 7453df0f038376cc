"""Derives a bundle's input limits from its dataset, line images and camera size."""

from collections.abc import Iterator, Sequence

from calib.calibration.image_statistics import SampleStatistics
from edge.core.errors import InputError
from edge.quality.input_limits import InputLimits, SizeRange, infer_color_mode


def fit_input_limits(
    dataset_images: Sequence[SampleStatistics],
    line_images: Sequence[SampleStatistics],
    camera_wh: tuple[int, int] | None,
    channels: int,
) -> InputLimits:
    """Accept the sizes of the dataset, `--line-images` and `--camera`, but none between them.

    A network with one input channel sees every frame in gray, so it accepts any color mode.
    """
    sources = [[image.size_wh for image in images] for images in (dataset_images, line_images)]
    sources = [sizes for sizes in (*sources, [camera_wh] if camera_wh else []) if sizes]
    dataset_mode, line_mode = (
        infer_color_mode(
            [image.chroma for image in images if not image.image_statistics.blank] or [0]
        )
        for images in (dataset_images, line_images or dataset_images)
    )
    if channels == 3 and {dataset_mode, line_mode} == {"color", "gray"}:
        raise InputError(
            f"--line-images has the color mode {line_mode!r}, but --data has {dataset_mode!r}; "
            "add --mono to validate and inspect in gray"
        )
    camera_sizes = sorted(sources[-1], key=lambda size: size[0] * size[1])
    return InputLimits(
        size_ranges=list(dict.fromkeys(map(SizeRange.from_sizes, sources))),
        color_mode=dataset_mode if channels == 3 else "any",
        typical_size_wh=camera_sizes[len(camera_sizes) // 2],
    )


def describe_input_limits(limits: InputLimits, images: Sequence[SampleStatistics]) -> Iterator[str]:
    """Yield report notes where `limits` and the dataset's `images` disagree."""
    if not limits.size_ranges[0].contains(*limits.typical_size_wh):
        yield (
            "The camera's {}x{} frames are accepted, but the dataset has none of that size. The "
            "accuracy applies only if its images were resized from such frames."
        ).format(*limits.typical_size_wh)
    violations = (
        limits.find_size_violation(image.size_wh) or limits.find_color_violation(image.chroma)
        for image in images
    )
    if messages := list(filter(None, violations)):
        yield f"{len(messages)} images of the dataset are outside the input limits ({messages[0]})."
