import os
import shutil
from pathlib import Path

import pytest

from tests.samples import picture
from tests.servers import hub_of
from tests.workspaces import call
from visgain import folders
from visgain.folders import path_fingerprint
from visgain.settings import parse_settings
from visgain.storage import PACKAGE
from visgain.watch import watch, watched


@pytest.fixture(params=["by contents", "by listing"])
def size(request, monkeypatch):
    if request.param == "by listing":
        monkeypatch.setattr(folders, "FEW_FILES", 0)


def rewrite_unnoticed(path):
    """With the size and the time that it had, as `cp -p` may."""
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        path.write_bytes(bytes(before.st_size))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    "change",
    [
        lambda images: rewrite_unnoticed(images / "a.png"),
        lambda images: (images / "a.png").rename(images / "d.png"),
        lambda images: (images / "b.png").unlink(),
        lambda images: (images.parent / "linked" / os.fsdecode(b"caf\xe9.png")).touch(),
    ],
)
def test_any_change_to_a_folder_shows(images, size, change):
    (images.parent / "linked").mkdir()
    for name, target in {"more": "../linked", "loop": ".", "dangling": "absent", "self": "self"}.items():
        (images / name).symlink_to(target)
    before = path_fingerprint(images)
    assert path_fingerprint(images) == before
    change(images)
    assert path_fingerprint(images) != before


def test_a_copy_of_a_small_folder_is_the_same_folder(images, tmp_path):
    assert path_fingerprint(
        shutil.copytree(images, tmp_path / "copy", copy_function=shutil.copyfile)
    ) == path_fingerprint(images)


def test_no_file_is_read_in_a_large_folder_nor_twice_in_a_small_one(images, monkeypatch):
    before = path_fingerprint(images)
    monkeypatch.delattr(folders, "file_digest")
    assert path_fingerprint(images) == before
    monkeypatch.setattr(folders, "FEW_FILES", 2)
    assert path_fingerprint(images) != before


@pytest.mark.parametrize("images", [".", None])
def test_images_in_the_workspace_itself_do_not_change_with_its_outputs(tmp_path, monkeypatch, images):
    monkeypatch.chdir(tmp_path)
    Path("mine.json").write_text("[]")
    Path("model").mkdir()
    settings = parse_settings({"model": {"name": "model"}, "ingest": {"data": "mine.json", "images": images}})

    def look():
        watch(settings)
        return watched(Path(), "ingest")

    before = look()
    for name in ("data/run/a.png", "mlruns/b.png", "variants/1/c.png", "mlflow.db-wal", "dvc.lock"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()
    assert look() == before
    picture(0).save("data/new.PNG")
    assert look() != before


def run_watch(folder, hub, **environment):
    """In a process of its own, since the hub's client reads its address on import."""
    on_loopback = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(folder / "hub"), "HF_TOKEN": "", "PYTHONSAFEPATH": "1"}
    call(folder, "python", PACKAGE / "template/stages/watch.py", **on_loopback | environment)


def test_a_hub_model_is_known_by_its_commit_also_without_a_network(tmp_path, serve):
    head = {"commit": "a" * 40}
    hub = serve(lambda _: (200, b"{}", {"X-Repo-Commit": head["commit"], "ETag": '"1"'}))
    (tmp_path / "params.yaml").write_text("model: {name: lab/model}")

    def revision(**environment):
        run_watch(tmp_path, hub, **environment)
        return watched(tmp_path, "base_model")["revision"]

    assert revision() == "a" * 40
    head["commit"] = "b" * 40
    assert revision() == revision(HF_HUB_OFFLINE="1") == "b" * 40


def test_hub_data_is_known_by_its_commit_also_when_the_hub_is_down(tmp_path, serve):
    hub = serve(hub_of("lab/mix", {}, commit="c" * 40))
    (tmp_path / "params.yaml").write_text("{model: {name: .}, ingest: {data: lab/mix}}")
    for offline in ("0", "1"):
        run_watch(tmp_path, hub, HF_HUB_OFFLINE=offline)
        assert watched(tmp_path, "ingest") == {"lab/mix": "c" * 40}


@pytest.mark.parametrize("name", ["data/downloads/mine.json", "data/run/kept.json", "data/demo/../mine.json"])
def test_a_users_file_among_the_outputs_is_still_watched(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path("model").mkdir()
    values = {"prepare": {"demo": {"source": "model"}}, "model": {"name": "model"}, "ingest": {"data": name}}
    seen = []
    for text in ("[1]", "[1, 2]"):
        Path(name).write_text(text)
        watch(parse_settings(values))
        seen.append(watched(Path(), "ingest"))
    assert seen[0] != seen[1]
