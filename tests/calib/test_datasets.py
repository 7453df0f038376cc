import pytest

from calib.datasets import load_dataset
from edge import InputError

YAML = "train: train/images\nval: val/images\nnames: [crack, no]\n"
LABEL = "1 0.5 0.5 0.2 0.4\n"


@pytest.fixture
def load_yolo(tmp_path):
    def write_and_load(yaml_text=YAML, label=LABEL, **write_options):
        for split in ("train", "val"):
            for kind in ("images", "labels"):
                (tmp_path / split / kind).mkdir(parents=True, exist_ok=True)
            for name in ("a.b.JPG", "good.png", "._a.b.JPG", "Thumbs.db"):
                (tmp_path / split / "images" / name).write_text(split + name)
            (tmp_path / split / "labels" / "a.b.txt").write_text(label, **write_options)
        (tmp_path / "list.txt").write_text(
            "./train/images/a.b.JPG\n\ntrain\\images\\good.png", **write_options
        )
        (tmp_path / "data.yaml").write_text(yaml_text, **write_options)
        return load_dataset(tmp_path)

    return write_and_load


@pytest.mark.parametrize("write_options", [{}, {"encoding": "utf-8-sig", "newline": "\r\n"}])
@pytest.mark.parametrize(
    ("yaml_text", "label"),
    [
        (YAML, LABEL),
        ("path: C:\\gone\n" + YAML, "\n1\t0.5  0.5 2e-1 .4 \n\n"),
        (YAML.replace(": train", ": ../train") + "nc: 2", "1.0 0.4 0.3 0.6 0.3 0.5 0.7"),
        (
            YAML.replace("train/images", "list.txt").replace("[crack, no]", "{1: no, 0: crack}"),
            LABEL,
        ),
    ],
)
def test_yolo_spelling_variants_give_same_dataset(load_yolo, yaml_text, label, write_options):
    dataset = load_yolo(yaml_text, label, **write_options)
    defective, good = dataset.train
    assert dataset.class_names == ["crack", "no"] and not len(good.class_ids)
    assert list(defective.class_ids) == [1]
    assert defective.boxes_xyxy[0] == pytest.approx([0.4, 0.3, 0.6, 0.7])


@pytest.mark.parametrize(
    "label",
    [
        "2 .5 .5 .1 .1",
        "-1 .5 .5 .1 .1",
        "crack .5 .5 .1 .1",
        "0 .5 .5 .1",
        "0 50 50 9 9",
        "0 0,5 0,5 0,1 0,1",
        "0 nan .5 .1 .1",
    ],
)
def test_yolo_invalid_label_error_names_line(load_yolo, label):
    with pytest.raises(InputError, match=r"a\.b\.txt, line 2"):
        load_yolo(label=LABEL + label)


@pytest.mark.parametrize(
    ("yaml_text", "message"),
    [
        ("names: [", "not YAML"),
        ("names: [a]", "no `train:`"),
        (YAML + "nc: 3", "`nc:` is 3"),
        (YAML.replace("no]", "crack]"), "a class twice"),
        (YAML.replace("val/", "valid/"), "valid/images, which does not exist"),
    ],
)
def test_yolo_invalid_yaml_error_names_field(load_yolo, yaml_text, message):
    with pytest.raises(InputError, match=message):
        load_yolo(yaml_text)


def test_yolo_uppercase_label_suffix_is_read(load_yolo, tmp_path):
    load_yolo()
    (tmp_path / "val/labels/a.b.txt").rename(tmp_path / "val/labels/a.b.TXT")
    assert list(load_dataset(tmp_path).val[0].class_ids) == [1]


def test_reorder_classes_matches_by_name(load_yolo):
    assert list(load_yolo().reorder_classes(["no", "crack"]).val[0].class_ids) == [0]
    with pytest.raises(InputError, match="but the model has"):
        load_yolo().reorder_classes(["crack", "yes"])


def test_generated_validation_split_has_every_class(tablets, tmp_path):
    (tmp_path / "d.yaml").write_text(f"train: {tablets}/images/train\nnames: [a, b, c, d, e]")
    dataset = load_dataset(tmp_path)
    assert (len(dataset.train), len(dataset.val)) == (80, 20)
    assert not {s.path for s in dataset.train} & {s.path for s in dataset.val}
    assert {i for sample in dataset.val for i in sample.class_ids} == {0, 1, 2, 3, 4}
