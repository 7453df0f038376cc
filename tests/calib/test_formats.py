"""One set of labels, saved in each format."""

import cProfile
import json
import shutil

import cv2
import numpy as np
import pytest

from calib.datasets import load_dataset
from edge import InputError
from edge.io.images import read_image

BOX = [0.1, 0.25, 0.4, 0.75]  # of an image 100 wide and 40 high
YOLO_ROW = "0 0.25 0.5 0.3 0.5"
VOC = (
    "<annotation><filename>wrong</filename><size><width>0</width><height>0</height></size><object>"
    "<name> crack </name><bndbox><xmin>10</xmin><ymin>10.0</ymin><xmax>40</xmax><ymax>30</ymax>"
    "</bndbox></object></annotation>"
)


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str):
        path.write_text(content, encoding="utf-8-sig", newline="\r\n")
    else:
        path.write_bytes(cv2.imencode(".png", content)[1].tobytes())


def make_image(seed):
    return np.random.default_rng(seed).integers(0, 256, (40, 100), np.uint8)


def write_coco(root, images="{split}", file="{split}/_annotations.coco.json", **changes):
    for seed, split in enumerate(("train", "valid")):
        write_file(root / images.format(split=split) / "a.PNG", make_image(seed))
        content = {
            "images": [{"id": 7, "file_name": "C:\\old\\a.PNG", "width": 100, "height": 40}],
            "categories": [{"id": 0, "name": "unused"}, {"id": 5, "name": "crack"}],
            "annotations": [{"image_id": 7, "category_id": 5, "bbox": [10, 10, 30, 20], **changes}],
        }
        write_file(root / file.format(split=split), json.dumps(content, indent=1))


def write_voc(root, text=VOC):
    for seed, stem in enumerate("ab"):
        write_file(root / "JPEGImages" / f"{stem}.png", make_image(seed))
        write_file(root / "Annotations" / f"{stem}.xml", text)
    write_file(root / "Annotations" / "._a.xml", "junk")
    write_file(root / "ImageSets" / "Main" / "val.txt", "b\n")


def write_masks(root):
    mask = np.zeros((20, 50), np.uint8)
    mask[5:15, 5:20] = 1
    for seed in range(2):
        write_file(root / "test" / "crack" / f"{seed}.png", make_image(seed))
        write_file(root / "ground_truth" / "crack" / f"{seed}_mask.png", mask)


@pytest.mark.parametrize(
    "save",
    [
        write_coco,
        lambda r: write_coco(r, "{split}2017", "annotations/instances_{split}2017.json"),
        write_voc,
        write_masks,
    ],
)
def test_each_format_gives_the_same_labels(tmp_path, save):
    save(tmp_path)
    dataset = load_dataset(tmp_path).reorder_classes(["spot", "crack"])
    (train,), (val,) = dataset.train, dataset.val
    assert train.path != val.path
    for sample in (train, val):
        assert list(sample.class_ids) == [1] and sample.boxes_xyxy[0] == pytest.approx(BOX)


@pytest.mark.parametrize(
    ("save", "deleted", "message"),
    [
        (lambda r: write_coco(r, category_id=9), None, "category 9"),
        (lambda r: write_coco(r, bbox=[1, 2]), None, r"annotations\[0\].bbox"),
        (lambda r: write_coco(r, bbox=[10, 10, 400, 9]), None, "off the image"),
        (lambda r: write_voc(r, VOC[:90]), None, "a.xml: not a VOC"),
        (lambda r: write_voc(r, VOC.replace("xmax", "x")), None, "no <bndbox/xmax>"),
        (write_voc, "JPEGImages/a.png", "a.xml: has no image"),
        (write_coco, "valid/a.PNG", "a.PNG is not"),
        (write_masks, "ground_truth/crack/1_mask.png", "1.png: has no mask"),
    ],
)
def test_invalid_labels_error_names_cause(tmp_path, save, deleted, message):
    save(tmp_path)
    if deleted:
        (tmp_path / deleted).unlink()
    with pytest.raises(InputError, match=message):
        load_dataset(tmp_path)


def test_voc_annotation_never_labels_two_images(tmp_path):
    for seed, name in enumerate(["bad/1.png", "good/1.png", "bad/2.png", "good/2.png"]):
        write_file(tmp_path / name, make_image(seed))
    for stem in "12":
        write_file(tmp_path / "bad" / f"{stem}.xml", VOC)
    dataset = load_dataset(tmp_path)
    labeled = [s.path.parent.name for s in (*dataset.train, *dataset.val) if len(s.class_ids)]
    assert labeled == ["bad", "bad"]
    write_file(tmp_path / "Annotations" / "1.xml", VOC)
    (tmp_path / "bad" / "1.xml").unlink()
    with pytest.raises(InputError, match=r"1\.xml: could label"):
        load_dataset(tmp_path)


def write_part_directories(root, count, layout):
    """Write `count` directories, each with a top.png. Part n has the class cn."""
    for part in range(count):
        write_file(root / f"{part}" / "top.png", make_image(part))
        if layout == "voc":
            write_file(root / f"{part}" / "top.xml", VOC.replace("crack", f"c{part}"))
    if layout == "coco":
        size, box, parts = {"width": 100, "height": 40}, [10, 10, 30, 20], range(count)
        content = {
            "images": [{"id": n, "file_name": f"{n}/top.png", **size} for n in parts],
            "categories": [{"id": n, "name": f"c{n}"} for n in parts],
            "annotations": [{"image_id": n, "category_id": n, "bbox": box} for n in parts],
        }
        write_file(root / "all.json", json.dumps(content))


@pytest.mark.parametrize("layout", ["coco", "voc"])
def test_repeated_image_names_resolve_in_linear_time(tmp_path, layout):
    calls = []
    for count in (40, 160):
        write_part_directories(tmp_path / str(count), count, layout)
        with cProfile.Profile() as profile:
            dataset = load_dataset(tmp_path / str(count))
        calls.append(sum(entry.callcount for entry in profile.getstats()))
        samples = [*dataset.train, *dataset.val]
        names = [dataset.class_names[sample.class_ids.item()] for sample in samples]
        assert names == [f"c{sample.path.parent.name}" for sample in samples]
        assert len(names) == count
    assert calls[1] < 5 * calls[0]


@pytest.mark.parametrize("channel", [None, 0, 2])
def test_mask_gives_one_box_per_component(tmp_path, channel):
    write_masks(tmp_path)
    boxes = [[3, 1, 4, 2], [7, 5, 20, 9], [45, 15, 50, 20]]
    mask = np.zeros((20, 50) if channel is None else (20, 50, 3), np.uint8)
    for left, top, right, bottom in boxes:
        mask[top:bottom, left:right, channel] = 255
    for path in tmp_path.glob("ground_truth/crack/*"):
        write_file(path, mask)
    (sample,) = load_dataset(tmp_path).val
    np.testing.assert_allclose(sample.boxes_xyxy * [50, 20, 50, 20], boxes, atol=1e-4)
    write_file(path, mask * 0)
    with pytest.raises(InputError, match="or an empty one"):
        load_dataset(tmp_path)


def test_deduplication_compares_bytes_of_equal_size_files(tmp_path):
    for name, seed in (("train/a/0", 0), ("train/b/1", 1), ("val/a/2", 1)):
        (tmp_path / name).parent.mkdir(parents=True)
        cv2.imwrite(str(tmp_path / f"{name}.bmp"), make_image(seed))
    assert load_dataset(tmp_path).duplicate_paths == [tmp_path / "train/b/1.bmp"]


def test_generated_split_keeps_augmentations_together(tmp_path):
    for index in range(60):
        write_file(
            tmp_path / "ab"[index % 2] / f"p{index % 20}_jpg.rf.{index:032x}.png", make_image(index)
        )
    dataset = load_dataset(tmp_path)
    train, val = ({s.path.name.split(".")[0] for s in x} for x in (dataset.train, dataset.val))
    assert (len(train), len(val), len(dataset.val)) == (16, 4, 12)


def test_image_in_both_splits_is_removed_from_training(tmp_path):
    for seed, name in enumerate(("train/a/0", "train/b/0", "val/a/0")):
        write_file(tmp_path / f"{name}.png", make_image(seed))
    copy = shutil.copy(tmp_path / "val/a/0.png", tmp_path / "train/a/renamed.png")
    dataset = load_dataset(tmp_path)
    assert dataset.duplicate_paths == [copy] and len(dataset.train) == 2


def test_read_image_converts_16_bit_and_applies_exif_rotation(tmp_path):
    write_file(tmp_path / "deep.png", make_image(0).astype(np.uint16) * 257)
    np.testing.assert_equal(read_image(tmp_path / "deep.png"), make_image(0))
    jpeg = cv2.imencode(".jpg", make_image(0))[1].tobytes()
    rotation_exif = bytes.fromhex(
        "ffe1 0022 457869660000 4d4d002a00000008 0001 011200030000000100060000 00000000"
    )
    (tmp_path / "plain.jpg").write_bytes(jpeg)
    (tmp_path / "turned.jpg").write_bytes(jpeg[:2] + rotation_exif + jpeg[2:])
    upright = np.rot90(read_image(tmp_path / "plain.jpg"), -1)
    np.testing.assert_equal(read_image(tmp_path / "turned.jpg"), upright)


def read_labels_by_name(path):
    dataset = load_dataset(path)
    return {
        s.path.name: sorted(
            (dataset.class_names[i], *box)
            for i, box in zip(s.class_ids, s.boxes_xyxy.tolist(), strict=True)
        )
        for s in (*dataset.train, *dataset.val)
    }


@pytest.mark.parametrize(
    ("one", "other", "images"),
    [
        ("formats/coco-dirty-marks", "formats/yolo-dirty-marks", 71),
        ("formats/steel-voc", "steel", 180),
    ],
)
def test_real_exports_of_the_same_labels_agree(shared_directory, one, other, images):
    first, second = (read_labels_by_name(shared_directory / "data" / n) for n in (one, other))
    assert len(first) == images
    for name, labels in first.items():
        for label, other_label in zip(labels, second[name], strict=True):
            assert label[0] == other_label[0] and label[1:] == pytest.approx(
                other_label[1:], abs=0.003
            )


@pytest.mark.parametrize(("name", "classes", "images"), [("capsule", 5, 328), ("tablets", 2, 178)])
def test_real_mask_and_class_directory_datasets_load(shared_directory, name, classes, images):
    dataset = load_dataset(shared_directory / "data" / name)
    assert len(dataset.train) + len(dataset.val) + len(dataset.duplicate_paths) == images
    assert {i for sample in dataset.val for i in sample.class_ids} == set(range(classes))


def write_yolo(root):
    for seed, split in enumerate(("train", "val")):
        write_file(root / "images" / split / "a.png", make_image(seed))
        write_file(root / "labels" / split / "a.txt", YOLO_ROW)
    write_file(root / "data.yaml", "train: images/train\nval: images/val\nnames: [crack]\n")


@pytest.mark.parametrize(
    ("save", "old", "new"),
    [
        (write_yolo, "labels/val/a.txt", "labels/val/a.png.txt"),
        (write_yolo, "labels/val/a.txt", "labels/val/A.txt"),
        (write_yolo, "labels/val/a.txt", "labels/val/a.Txt"),
        (write_yolo, "labels/val/a.txt", "labels/valid/a.txt"),
        (write_yolo, "labels/val/a.txt", "labels/val/day/a.txt"),
        (write_yolo, "labels/val/a.txt", "labels/a.txt"),
        (write_yolo, "labels/val/a.txt", "images/val/a.txt"),
        (write_voc, "Annotations/a.xml", "Annotations/a.png.xml"),
    ],
)
def test_misnamed_label_file_is_refused(tmp_path, save, old, new):
    save(tmp_path)
    (tmp_path / new).parent.mkdir(exist_ok=True)
    (tmp_path / old).rename(tmp_path / new)
    with pytest.raises(InputError, match=f"{new}: (matches|has) no image"):
        load_dataset(tmp_path)


@pytest.mark.parametrize(
    ("save", "name", "content", "message"),
    [
        (write_yolo, "labels/train/gone.txt", "", "gone.txt: matches no image"),
        (
            write_masks,
            "ground_truth/crack/2_mask.png",
            make_image(0),
            "2_mask.png: matches no image",
        ),
        (write_masks, "ground_truth/crack/0.png", make_image(0), "masks the same image"),
    ],
)
def test_surplus_label_file_is_refused(tmp_path, save, name, content, message):
    save(tmp_path)
    write_file(tmp_path / name, content)
    with pytest.raises(InputError, match=message):
        load_dataset(tmp_path)


def test_coco_entry_without_image_is_refused(tmp_path):
    write_coco(tmp_path)
    (tmp_path / "valid" / "a.PNG").unlink()
    with pytest.raises(InputError, match="is not among the val images"):
        load_dataset(tmp_path)


def test_yolo_text_files_that_label_no_split_are_ignored(tmp_path):
    write_yolo(tmp_path)
    write_file(tmp_path / "images" / "spare" / "b.png", make_image(3))
    for name, content in {
        "labels/train/classes.txt": "0\n1\n",
        "labels/README.roboflow.txt": "",
        "labels/train/how we label.txt": "3 people labelled these.",
        "images/train/list.txt": "0001.png\n",
        "images/train/a.txt": YOLO_ROW,
        "labels/spare/b.txt": YOLO_ROW,
        "labels/test/c.txt": YOLO_ROW,
    }.items():
        write_file(tmp_path / name, content)
    assert [list(sample.class_ids) for sample in load_dataset(tmp_path).train] == [[0]]


@pytest.mark.parametrize(
    ("save", "linked"),
    [
        (write_yolo, "labels"),
        (write_voc, "Annotations"),
        (write_coco, "valid"),
        (write_masks, "test/crack"),
    ],
)
def test_linked_directory_gives_the_same_labels(tmp_path, save, linked):
    save(root := tmp_path / "data")
    (root / linked).symlink_to((root / linked).rename(tmp_path / "store"))
    dataset = load_dataset(root)
    assert [len(sample.class_ids) for sample in (*dataset.train, *dataset.val)] == [1, 1]
