"""Where one benchmark's files and images lie."""

from collections.abc import Collection, Container
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath

from visgain.data.image_paths import build_root_prefixes, is_within_roots
from visgain.data.images import ImageFile, read_image, read_image_file
from visgain.errors import VisgainError, reachable
from visgain.settings import QuestionSettings


@dataclass
class Source:
    settings: QuestionSettings
    trained_on: Container[str] = ()  # keys of images to leave out, where the benchmark has no fixed list
    answered: Collection[str] | None = None  # ids of existing answers, which then stand for such a list

    def __post_init__(self) -> None:
        self.path = self.settings.data.expanduser()
        self.folder = self.path if self.path.is_dir() else self.path.parent
        for path in filter(None, (self.path, self.settings.images)):
            if not reachable(path.expanduser()).exists():
                raise VisgainError(f"{path} does not exist")

    def matches(self, *patterns: str) -> list[Path]:
        """The files in the folder for the first pattern that has any."""
        found = (sorted(path for path in self.folder.glob(each) if not path.name.startswith(".")) for each in patterns)
        return next(filter(None, found), [])

    def files(self, *patterns: str) -> list[Path]:
        """The file that the user named, or those that match in the folder that they named."""
        if found := self.matches(*patterns) if self.path.is_dir() else [self.path]:
            return found
        raise VisgainError(f"{self.path} holds none of {', '.join(patterns)}: name the benchmark's file or its folder")

    @cached_property
    def image_folders(self) -> list[Path]:
        root = (self.settings.images or self.folder).expanduser()
        return [root, *sorted(path for path in root.iterdir() if path.is_dir() and not path.name.startswith("."))]

    @cached_property
    def root_prefixes(self) -> tuple[str, ...]:
        return build_root_prefixes([self.image_folders[0], self.folder])

    def image_path(self, name: str) -> Path | None:
        """In the image folder, or else one level down, where downloads put `images/` or `val2014/`."""
        relative, (root, *below) = PurePosixPath(name.replace("\\", "/")), self.image_folders
        for folders, tail in (([root], relative), (below, relative), ([root], relative.name), (below, relative.name)):
            paths = (folder / tail for folder in folders)
            found = [path for path in paths if is_within_roots(path, self.root_prefixes) and path.is_file()]
            if len({path.resolve() for path in found}) > 1:
                raise VisgainError(f"the image {name} could be {found[0]} or {found[1]}: name the folder of images")
            if found:
                return found[0]
        return None

    def image(self, picture: str | bytes, question: str) -> ImageFile:
        if isinstance(picture, bytes):
            return read_image(picture, f"question {question} in {self.path}")
        if path := self.image_path(picture):
            return read_image_file(path)
        raise self.missing_image(picture)

    def missing_image(self, name: str) -> VisgainError:
        return VisgainError(
            f"missing image: {self.image_folders[0] / name}, nor is it one folder down: "
            "name the folder of images with --images, or with `images` in params.yaml"
        )
