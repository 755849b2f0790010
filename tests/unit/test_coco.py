import json

import pytest

from tests.samples import picture, write_json
from visgain import VisgainError
from visgain.data.coco import Box, Photo, read_coco


def annotations(file_name, category):
    return {
        "images": [{"id": 1, "file_name": file_name, "width": 60, "height": 44}],
        "categories": [{"id": 1, "name": category}],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": [1, 2, 3.5, 4]}],
    }


def test_cocos_own_layout_is_read(tmp_path, images):
    (tmp_path / "coco" / "annotations").mkdir(parents=True)
    (tmp_path / "coco" / "val").symlink_to(images)
    captions = annotations("a.png", "") | {"categories": [], "annotations": [{"image_id": 1, "caption": "A man. "}]}
    as_text = {"image_id": "1", "category_id": "1", "bbox": ["1", "2", "3.5", "4"], "iscrowd": "0"}
    files = {
        "instances_val": annotations("a.png", "person") | {"annotations": [as_text]},
        "person_keypoints_val": annotations("a.png", "person"),
        "instances_train": annotations("not downloaded.png", "person"),
        "captions_val": captions,
    }
    for name, content in files.items():
        write_json(tmp_path / "coco" / "annotations" / f"{name}.json", content)
    expected = Photo(tmp_path / "coco" / "val" / "a.png", 60, 44, [Box("person", (1, 2, 3.5, 4))], ["A man."])
    assert read_coco(tmp_path / "coco") == ([expected], ["person"])


def test_splits_that_reuse_ids_and_file_names_stay_apart(tmp_path):
    for split, category in (("train", "dog"), ("valid", "bus")):
        (tmp_path / split).mkdir()
        picture(0).save(tmp_path / split / "1.png")
        write_json(tmp_path / split / "_annotations.coco.json", annotations("1.png", category))
    assert [(p.path.parent.name, p.objects) for p in read_coco(tmp_path)[0]] == [("train", ["dog"]), ("valid", ["bus"])]
    write_json(tmp_path / "loose.json", annotations("1.png", "dog"))
    with pytest.raises(VisgainError, match="which could be"):
        read_coco(tmp_path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"images": [', "Invalid JSON"),
        ('{"images": [{"id": 1}]}', "images.0.file_name: Field required"),
        (json.dumps(annotations("a.png", "")), "categories.0.name"),
        (json.dumps(annotations("a.png", "dog")).replace("3.5", "NaN"), "annotations.0.bbox.2"),
        ("{}", "no image with boxes"),
    ],
)
def test_bad_annotations_are_named(tmp_path, text, message):
    (tmp_path / "instances.json").write_text(text)
    with pytest.raises(VisgainError, match=message):
        read_coco(tmp_path)
