"""The image files of an export, in a form that any trainer reads correctly."""

from pathlib import Path

from visgain.data.images import for_other_tools
from visgain.data.shards import Shards
from visgain.errors import Damaged


class ImageFolder:
    """Each image once, written under `draft`, which is to become `final`."""

    def __init__(self, shards: Shards, draft: Path, final: Path) -> None:
        self.shards = shards
        self.draft = draft
        self.final = final
        self.names: dict[str, str] = {}

    def path(self, key: str) -> str:
        if key not in self.names:
            if not key.isalnum():  # it becomes a file name, and the run may be someone else's
                raise Damaged(f"{self.shards.folder} is damaged: {key[:80]!r} is not an image's digest")
            data, extension = for_other_tools(self.shards.read(key))
            self.names[key] = f"{key[:2]}/{key}.{extension}"
            (self.draft / key[:2]).mkdir(parents=True, exist_ok=True)
            (self.draft / self.names[key]).write_bytes(data)
        return str(self.final / self.names[key])
