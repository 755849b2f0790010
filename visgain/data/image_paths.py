"""Resolve a record's image path to a file, within the directories that the user has named."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from visgain.errors import BadRecord, reachable
from visgain.folders import entry

# OCR-VQA names each image after a book's ISBN or ASIN, and calls it .jpg whatever its format.
OCR_VQA_PATH = re.compile(r"(?i:ocr[-_]?vqa)|/(?!0{4})(\d{9}[\dX]|B[\dA-Z]{9})\.jpg$")


@dataclass(frozen=True)
class ImageLocator:
    directory: Path  # where relative paths start
    root_prefixes: tuple[str, ...]  # from `build_root_prefixes`

    def find_image(self, name: str) -> tuple[Path, bool]:
        """Return the file, and whether its suffix differs from that of `name`."""
        try:
            for spelling in dict.fromkeys((name, name.replace("\\", "/"))):
                if not is_within_roots(path := self.directory / spelling, self.root_prefixes):
                    raise BadRecord(
                        f"image outside the data: {name[:200]}: add its directory to ingest.image_roots to allow it"
                    )
                if path.is_file():
                    return path, False
                reachable(path)  # only after a miss, so that an image that is there costs one lookup
            substitutes = list(filter(Path.is_file, list_substitutes(path)))
        except (OSError, ValueError) as error:
            raise BadRecord(f"bad image path: {name[:200]!r}: {getattr(error, 'strerror', error)}") from None
        if len(substitutes) != 1:
            others = f" ({len(substitutes)} files differ from it only in suffix)" if substitutes else ""
            raise BadRecord(f"missing image: {self.directory / name}{others}")
        return substitutes[0], True

    def get_image_state(self, name: str) -> str | None:
        """Return the state of the file that `name` leads to, if there is one."""
        try:
            return file_state(self.find_image(name)[0])
        except BadRecord, OSError:
            return None


def list_substitutes(path: Path) -> list[Path]:
    """A PNG with the name of a missing JPEG is elsewhere more likely to be its segmentation mask or depth map."""
    if path.suffix != ".jpg":
        return []
    suffixes = [".jpeg", ".gif", *([".png"] if OCR_VQA_PATH.search(path.as_posix()) else [])]
    return list(map(path.with_suffix, suffixes))


def build_root_prefixes(directories: Iterable[Path]) -> tuple[str, ...]:
    """Return each directory's absolute path with a final slash, both as it is written and with symlinks resolved."""
    paths = [directory.expanduser().absolute() for directory in directories]
    roots = dict.fromkeys([*map(resolve_parent_references, paths), *map(Path.resolve, paths)])
    return tuple(str(root).rstrip("/") + "/" for root in roots)


def resolve_parent_references(path: Path) -> Path:
    """Resolve `path` up to its last `..`, whose meaning depends on symlinks. Symlinks after that stay."""
    if ".." not in path.parts:
        return path
    end = len(path.parts) - path.parts[::-1].index("..")
    return Path(*path.parts[:end]).resolve().joinpath(*path.parts[end:])


def is_within_roots(path: Path, root_prefixes: tuple[str, ...]) -> bool:
    """A symlink below a root may lead anywhere."""
    absolute_path = resolve_parent_references(path.absolute())
    return str(absolute_path).startswith(root_prefixes) or str(path.resolve()).startswith(root_prefixes)


def file_state(path: Path) -> str:
    """Any write changes it."""
    return str(entry(str(path), path.stat()))
