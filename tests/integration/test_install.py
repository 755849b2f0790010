"""The package as pip installs it, away from the checkout. Its dependencies are those of this environment."""

import os
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest

from tests.workspaces import STAGES, call, commit, edit, repro, small_demo

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_installed_visgain_runs_the_demo(tmp_path, idefics3, route):
    source, environment, workspace = tmp_path / "source", tmp_path / "environment", tmp_path / "work"
    for name in ("visgain", "stages", "flows", "tests"):
        shutil.copytree(ROOT / name, source / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "dvc.yaml", "params.yaml"):
        shutil.copy(ROOT / name, source)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", environment], check=True)
    [packages] = environment.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(site.getsitepackages()[0])
    pip = [environment / "bin" / "python", "-m", "pip", "--quiet"]
    if route == "wheel":
        call(tmp_path, *pip, "wheel", "--no-deps", source)
        [package] = tmp_path.glob("*.whl")
        call(tmp_path, "git", "init", "--quiet", workspace)
    else:
        call(source, "git", "init", "--quiet")
        commit(source)
        package = f"git+{source.as_uri()}"
    call(tmp_path, *pip, "install", "--no-deps", "--ignore-installed", package)
    shutil.rmtree(source)
    assert not {"stages", "flows", "tests"} & {path.name for path in packages.iterdir()}

    path = os.pathsep.join([str(environment / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]])
    call(tmp_path, environment / "bin" / "visgain", "init", "work")
    assert (workspace / "visgain").resolve() == packages / "visgain"
    assert sorted(path.name for path in workspace.glob("*/*.py") if path.parent.name in ("stages", "flows")) == sorted(
        path.name for folder in ("stages", "flows") for path in (ROOT / folder).glob("*.py")
    )
    edit(workspace, small_demo(idefics3))
    if route == "wheel":  # git builds the same wheel, so there the first stages are enough
        assert repro(workspace, PATH=path) == STAGES
        assert "Gallery" in (workspace / "data/run/report.html").read_text()
    else:
        assert repro(workspace, "ingest", PATH=path) == {"prepare@demo", "ingest"}
    assert (workspace / "visgain").resolve() == packages / "visgain"


def test_a_workspace_that_links_to_an_earlier_install_follows_this_environment(tmp_path):
    earlier = shutil.copytree(ROOT / "visgain", tmp_path / "earlier" / "visgain", symlinks=True)
    (workspace := tmp_path / "work").mkdir()
    (workspace / "visgain").symlink_to(earlier)
    code = "import pathlib, visgain.workspace as own; own.link_library(pathlib.Path())"
    call(workspace, sys.executable, "-c", code)
    assert (workspace / "visgain").resolve() == (ROOT / "visgain").resolve()
