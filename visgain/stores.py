"""A run on an fsspec store, such as s3://bucket/run. Work is done on a copy in the cache, which is kept in step."""

import json
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from visgain.cache import Entry
from visgain.errors import OutputConflict, VisgainError, one_line
from visgain.folders import list_files
from visgain.loops import map_ahead
from visgain.run import Run
from visgain.settings import refuse_url
from visgain.storage import fingerprint, replacing, write_json

URL = re.compile(r"[A-Za-z][\w+.-]+(://|::)")
FOLDERS = re.compile(r"(ingest|blurred|models/[^/]+)/")  # each is made whole, and replaced whole
TABLES = "ingest/*.parquet", "blurred/index.parquet", "scores.parquet", "rejected*.parquet", "selections/*", "masks/*"
LOGS = "models/*/training.json"
LARGE_FILES = "ingest/images/*.tar", "report.html", "results.md"
LAST = "index.parquet", "config.json", "scores.parquet"  # whoever finds one of these finds what goes with it
MARK = ".visgain.sender"  # each upload begins by leaving a new mark
UPLOADS = ".visgain.uploads"  # MARK.INDEX for each file of an upload, and MARK.json once they are all there


def is_url(location: str | Path) -> bool:
    return isinstance(location, str) and bool(URL.match(location))


def local_path(location: str | Path) -> Path:
    """Or a URL would become a folder named `s3:`."""
    return refuse_url(Path(location)).expanduser()


class Ledger(BaseModel):
    synced: dict[str, tuple[str, str]] = {}  # each file's state here and version there, when they were last the same
    unsent: list[str] = []
    marks: list[str] = []  # the one that the store had, and those of this copy's uploads since


class Mirror:
    def __init__(self, url: str, root: Path) -> None:
        self.url, self.root = url, root
        self.file = root / ".ledger.json"
        self.ledger = Ledger.model_validate_json(self.file.read_bytes()) if self.file.exists() else Ledger()
        with self.reaching():
            import fsspec

            self.store, base = fsspec.url_to_fs(url, skip_instance_cache=True)
        self.base = base.rstrip("/")

    @contextmanager
    def reaching(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # each store's client has kinds of its own
            kept = f" What was made is kept in {self.root}, and the next command sends it." * bool(self.ledger.unsent)
            raise VisgainError(f"can't use {self.url}: {type(error).__name__}: {one_line(error)}.{kept}") from None

    def note(self, **changes: Any) -> None:
        self.ledger = self.ledger.model_copy(update=changes)
        write_json(self.file, self.ledger.model_dump())

    def here(self) -> dict[str, str]:
        files = list_files(os.path.realpath(self.root), set(), ("",))
        return {name[1:]: str(state) for name, *state in files if "/." not in name}

    def there(self) -> dict[str, str]:
        self.store.invalidate_cache()
        found = self.store.find(self.base, detail=True)
        files = {name.removeprefix(self.base): fingerprint(details) for name, details in found.items()}
        return {name[1:]: version for name, version in files.items() if "/." not in name and "//" not in name}

    def mark(self) -> str:
        with self.reaching(), suppress(FileNotFoundError):
            return self.store.cat_file(f"{self.base}/{MARK}").decode()
        return ""

    def pull(self, wanted: tuple[str, ...]) -> list[Path]:
        """Afterwards each file here is as the store has it. Returns the paths of those that were not fetched."""
        with self.reaching():
            self.finish_uploads()
        mark = self.mark()
        if self.ledger.unsent and mark not in self.ledger.marks:
            raise VisgainError(
                f"{self.root} holds results that never reached {self.url}, which has changed since. Copy what you "
                "need from that folder, and then remove it"
            )
        self.push()
        with self.reaching():
            there = self.there()
            for name, state in self.here().items():
                if self.ledger.synced.get(name) != (state, there.get(name)):
                    (self.root / name).unlink()
            absent = [name for name in there if not (self.root / name).exists()]
            list(map_ahead(self.download, [name for name in absent if any(fnmatch(name, own) for own in wanted)]))
        self.note(synced={name: (state, there[name]) for name, state in self.here().items()}, marks=[self.mark()])
        return [self.root / name for name in there if name not in self.ledger.synced]

    def download(self, name: str) -> None:
        with replacing(self.root / name) as draft:
            self.store.get_file(f"{self.base}/{name}", str(draft))

    def note_changes(self) -> None:
        synced = {name: state for name, (state, _) in self.ledger.synced.items()}
        self.note(unsent=[name for name, state in self.here().items() if synced.get(name) != state])

    def push(self) -> None:
        """The run's files change only after all new ones are on the store."""
        if not (unsent := self.ledger.unsent):
            return
        folders = tuple({match[0] for name in unsent if (match := FOLDERS.match(name))})
        self.note(marks=[*self.ledger.marks, mark := uuid.uuid4().hex])
        with self.reaching():
            self.write_file(MARK, mark.encode())
            for name in self.list_uploads():
                if name.partition(".")[0] in self.ledger.marks:  # of this copy's earlier attempts
                    self.store.rm_file(f"{self.base}/{UPLOADS}/{name}")
            list(map_ahead(lambda index: self.upload(unsent[index], f"{mark}.{index}"), range(len(unsent))))
            stale = [name for name in self.there().keys() - set(unsent) if name.startswith(folders)]
            self.write_file(f"{UPLOADS}/{mark}.json", json.dumps({"new": unsent, "stale": stale}).encode())
            self.finish_uploads()
            here, there = self.here(), self.there()
        self.note(synced=self.ledger.synced | {name: (here[name], there[name]) for name in unsent}, unsent=[])

    def list_uploads(self) -> list[str]:
        self.store.invalidate_cache()
        directory = f"{self.base}/{UPLOADS}"
        return [name.removeprefix(f"{directory}/") for name in self.store.find(directory)]

    def finish_uploads(self) -> None:
        """Move each complete upload into the run. Any machine can finish what another has begun."""
        uploads = set(self.list_uploads())
        for manifest_name in sorted(name for name in uploads if name.endswith(".json")):
            manifest_path, mark = f"{self.base}/{UPLOADS}/{manifest_name}", manifest_name.removesuffix(".json")
            with suppress(FileNotFoundError):  # another machine has finished it
                manifest = json.loads(self.store.cat_file(manifest_path))
                moves = [
                    (f"{mark}.{index}", name) for index, name in enumerate(manifest["new"]) if "/." not in f"/{name}"
                ]
                for is_last in (False, True):
                    pending = [move for move in moves if move[0] in uploads and move[1].endswith(LAST) == is_last]
                    list(map_ahead(lambda move: self.move_into_run(*move), pending))
                for name in filter(FOLDERS.match, self.there().keys() & set(manifest["stale"])):
                    self.store.rm_file(f"{self.base}/{name}")
                self.store.rm_file(manifest_path)

    def move_into_run(self, upload_name: str, name: str) -> None:
        source, target = f"{self.base}/{UPLOADS}/{upload_name}", self.prepare_path(name)
        with suppress(FileNotFoundError):  # another machine has moved it
            if type(self.store).mv.__qualname__ == "AbstractFileSystem.mv":  # which expands glob patterns
                self.store.cp_file(source, target)
                self.store.rm_file(source)
            else:
                self.store.mv(source, target)

    def upload(self, name: str, upload_name: str) -> None:
        self.store.put_file(str(self.root / name), self.prepare_path(f"{UPLOADS}/{upload_name}"))

    def write_file(self, name: str, content: bytes) -> None:
        self.store.pipe_file(self.prepare_path(name), content)

    def prepare_path(self, name: str) -> str:
        """Return the path of `name` on the store, with its parent directory created."""
        path = f"{self.base}/{name}"
        # On S3 this tries to create the bucket, which a policy for one prefix forbids. The write needs no directory.
        with suppress(PermissionError):
            self.store.makedirs(path.rpartition("/")[0], exist_ok=True)
        return path


@contextmanager
def opened(location: str | Path, images: bool = True) -> Iterator[Run]:
    """A run to read and write as a folder. From a store its tables are fetched, and on request its images."""
    if not is_url(location):
        yield Run(local_path(location))
        return
    url = str(location).rstrip("/")
    if re.search(r"://[^/]*:[^/]*@|\?", url):
        raise VisgainError("a run's address must hold no password or query: give those in fsspec's configuration")
    with Entry("runs", fingerprint(url), url, alone=True) as entry:
        mirror = Mirror(url, entry.folder)
        run = Run(entry.folder)
        run.unfetched = mirror.pull((*TABLES, LOGS, *(LARGE_FILES if images else ())))
        try:
            yield run
        except OutputConflict as error:
            raise OutputConflict(str(error).replace(str(run.root), url)) from None
        mirror.note_changes()
        mirror.push()


def place_of(path: Path, run: Run, location: str | Path) -> Any:
    """Where users find one of the run's files."""
    return f"{str(location).rstrip('/')}/{path.relative_to(run.root)}" if is_url(location) else path
