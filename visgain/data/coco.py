"""Read and write folders of COCO-format annotations with their images."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from visgain.data.coco_file import read_annotation_file
from visgain.errors import VisgainError, reachable
from visgain.storage import write_json


@dataclass(frozen=True)
class Box:
    name: str
    bbox: tuple[float, ...]  # left, top, width and height, in pixels; empty where only the class is given
    crowd: bool = False


@dataclass
class Photo:
    path: Path
    width: int
    height: int
    boxes: list[Box] = field(default_factory=list)
    captions: list[str] = field(default_factory=list)

    @property
    def objects(self) -> list[str]:
        return list(dict.fromkeys(box.name for box in self.boxes))


def read_coco(folder: Path) -> tuple[list[Photo], list[str]]:
    """The photographs that have boxes and a file, and the names of all classes.

    Any layout will do: COCO's `annotations/` beside `val2017/`, or an annotation file within each split's folder.
    """
    if not reachable(folder).is_dir():
        raise VisgainError(f"the COCO-format folder {folder} does not exist")
    files: dict[str, list[Path]] = defaultdict(list)
    for path in sorted(files_under(folder)):
        files[path.name].append(path)
    photos: dict[Path, Photo] = {}
    classes: set[str] = set()
    for source in sorted(path for name, paths in files.items() if name.lower().endswith(".json") for path in paths):
        classes |= add_annotations(source, files, photos)
    for photo in photos.values():  # COCO's keypoint files repeat the boxes of people
        photo.boxes = list(dict.fromkeys(photo.boxes))
    labelled = [photo for _, photo in sorted(photos.items()) if photo.boxes]
    if not labelled:
        raise VisgainError(f"{folder} holds no image with boxes: it needs COCO-format JSON and the images it names")
    return labelled, sorted(classes)


def files_under(folder: Path) -> Iterator[Path]:
    for path in folder.iterdir():  # unlike rglob, this follows links, which is how labs share data sets
        if not path.name.startswith("."):
            yield from files_under(path) if path.is_dir() else [path]


def read_labels(source: Path) -> tuple[dict[str, Photo], set[str]]:
    """One file's photographs by their id, with paths as the file gives them, and its classes if it has objects."""
    content = read_annotation_file(source)
    if not content.images or not content.annotations:  # another kind of file
        return {}, set()
    photos = {image.id: Photo(Path(image.file_name), image.width, image.height) for image in content.images}
    names = {category.id: category.name for category in content.categories}
    for number, note in enumerate(content.annotations):
        if note.image_id not in photos or ((note.bbox or note.category_id) and note.category_id not in names):
            raise VisgainError(f"{source}: annotations.{number} names an image or a category that the file lacks")
        if note.category_id:
            photos[note.image_id].boxes.append(Box(names[note.category_id], note.bbox or (), note.iscrowd))
        if note.caption:
            photos[note.image_id].captions.append(note.caption)
    return photos, set(names.values()) if any(note.category_id for note in content.annotations) else set()


def add_annotations(source: Path, files: dict[str, list[Path]], photos: dict[Path, Photo]) -> set[str]:
    """Ids hold only within one file, so photographs are matched across files by their path."""
    labelled, classes = read_labels(source)
    boxed = False
    for labels in labelled.values():
        if path := locate(str(labels.path), source, files):  # a split may not have been downloaded
            photo = photos.setdefault(path, Photo(path, labels.width, labels.height))
            photo.boxes += (boxes := [box for box in labels.boxes if box.bbox])
            photo.captions += labels.captions
            boxed |= bool(boxes)
    return classes if boxed else set()


def locate(file_name: str, source: Path, files: dict[str, list[Path]]) -> Path | None:
    parts = Path(file_name.replace("\\", "/")).parts
    namesakes = files.get(parts[-1], [])
    matches = [path for path in namesakes if path.parts[-len(parts) :] == parts] or namesakes
    if len(matches) > 1:
        matches = [path for path in matches if path.is_relative_to(source.parent)] or matches
    if len(matches) > 1:
        raise VisgainError(f"{source} names {file_name}, which could be {matches[0]} or {matches[1]}")
    return matches[0] if matches else None


def write_coco(folder: Path, photos: list[Photo], classes: list[str]) -> None:
    """One annotation file, with boxes and captions, for photographs that lie under `folder`."""
    category_ids = {name: number for number, name in enumerate(classes, 1)}
    images, notes = [], []
    for image_id, photo in enumerate(photos, 1):
        name = photo.path.relative_to(folder).as_posix()
        images.append({"id": image_id, "file_name": name, "width": photo.width, "height": photo.height})
        for box in photo.boxes:
            shape = {"bbox": box.bbox, "area": box.bbox[2] * box.bbox[3], "iscrowd": int(box.crowd)}
            notes.append({"image_id": image_id, "category_id": category_ids[box.name], **shape})
        notes += [{"image_id": image_id, "caption": caption} for caption in photo.captions]
    write_json(
        folder / "annotations.json",
        {
            "images": images,
            "categories": [{"id": number, "name": name} for name, number in category_ids.items()],
            "annotations": [{"id": number, **note} for number, note in enumerate(notes, 1)],
        },
    )
