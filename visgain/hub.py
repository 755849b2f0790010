"""Data sets and models on the Hugging Face hub. No script of a data set runs."""

import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from visgain.errors import VisgainError, causes, one_line, some_of

HUB_ID = re.compile(r"(?P<repo>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(@(?P<revision>.+))?")
NOT_FOUND = "the hub has nothing of that name for you. Check the name, and for a private one use `hf auth login`"


def is_hub_name(data: str) -> bool:
    """`hub`, `owner/name` or `owner/name@revision`, unless it is a path here or could be a slip for one."""
    match = HUB_ID.fullmatch(data)
    return not Path(data).exists() and (data == "hub" or bool(match and not Path(match["owner"]).exists()))


def hub_fault(error: BaseException) -> str:
    """The cause and the remedy, where the hub's client is behind the error."""
    from huggingface_hub import constants, errors

    faults = {
        errors.GatedRepoError: "it is gated. Accept its terms on the hub, and sign in with `hf auth login`",
        errors.RevisionNotFoundError: "the hub has no such revision of it. Check the revision",
        errors.RepositoryNotFoundError: NOT_FOUND,
        errors.HFValidationError: NOT_FOUND,
    }
    chain = causes(error)
    for kind, fault in faults.items():
        if any(isinstance(link, kind) for link in chain):
            return fault
    for link in chain:
        if isinstance(link, errors.HfHubHTTPError) and link.response.status_code in (401, 403):
            return NOT_FOUND
    if any(isinstance(link, errors.LocalEntryNotFoundError | ConnectionError | socket.gaierror) for link in chain):
        if constants.HF_HUB_OFFLINE:
            return "it is not in the cache, and HF_HUB_OFFLINE forbids a download. Unset that"
        return "the hub can't be reached. Check the network, or download it elsewhere and name its folder"
    return one_line(error)


@contextmanager
def hub_data_set(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub's client passes on those of its HTTP library too
        cause = hub_fault(error)
        raise VisgainError(f"{name} is no path here, and the hub did not give it as a data set: {cause}") from None


def data_set_commit(name: str) -> str | None:
    from huggingface_hub import dataset_info

    repo, _, revision = name.partition("@")
    return dataset_info(repo, revision=revision or None).sha


def model_commit(name: str, revision: str | None) -> str:
    """The one that transformers would load: the hub's, or without a network the one in the cache."""
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(name, "config.json", revision=revision)).parent.name


def download_split(name: str, subset: str | None, split: str) -> tuple[Path, list[Path]]:
    """The data set's folder, and the files of one split."""
    from huggingface_hub import HfFileSystem, hf_hub_download

    with hub_data_set(name):
        urls = split_files(name.partition("@")[0], data_set_commit(name), subset, split)
        files: list[Any] = [HfFileSystem().resolve_path(url) for url in urls]
        paths = [
            Path(hf_hub_download(file.repo_id, file.path_in_repo, repo_type="dataset", revision=file.revision))
            for file in files
        ]
    return paths[0].parents[files[0].path_in_repo.count("/")], paths


def copied_split(folder: Path, subset: str | None, split: str) -> list[Path]:
    """The files of one split, in a copy of a repository."""
    try:
        return list(map(Path, split_files(str(folder), None, subset, split)))
    except Exception as error:  # `datasets` has many kinds
        raise VisgainError(f"{folder} can't be read as a data set: {one_line(error)}") from None


def split_files(repo: str, commit: str | None, subset: str | None, split: str) -> list[str]:
    """`datasets` only says which files those are. Its own reading fails on ids that are now text and now numbers."""
    import datasets

    splits = datasets.load_dataset_builder(repo, subset, revision=commit).config.data_files
    if split not in splits:
        raise ValueError(f"it has no split {split!r}, only {some_of(splits)}: name one in ingest.split")
    return splits[split]
