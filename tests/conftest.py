import functools
import shutil
import subprocess
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from hypothesis import settings

import visgain
from tests import tiny
from tests.benchmark_files import RUBRICS
from tests.flash_reference import register_flash_reference
from tests.published import save_all
from tests.samples import MIXED, picture, write_json
from tests.scored_runs import VIG_RULE
from tests.servers import serving
from tests.workspaces import STAGES, commit, repro, small_demo
from visgain.data.ingest import ingest
from visgain.run import Run
from visgain.settings import IngestSettings

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")

SLOWEST_FILES = ["paper_recipes", "flows", "pipeline", "install", "smolvlm", "ranks", "tracking", "cluster", "kills"]


def pytest_collection_modifyitems(items):
    """Start the slowest files first, so that no worker is left with one at the end."""
    ranks = {f"test_{name}": rank for rank, name in enumerate(SLOWEST_FILES)}
    items.sort(key=lambda item: ranks.get(item.path.stem, len(ranks)))


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VISGAIN_CACHE", str(tmp_path / "cache"))
    for name in ("MLFLOW_TRACKING_URI", "OPENAI_BASE_URL", "OPENAI_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("visgain.evaluation.downloads.GITHUB", "no-network:")
    monkeypatch.setattr("visgain.storage.RESERVED_BYTES", 0)  # the tests must also pass on a nearly full disk
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a tiny model of any family."""
    return functools.cache(lambda family: tiny.SAVERS[family](tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="session")
def idefics3(tiny_model):
    return tiny_model("idefics3")


@pytest.fixture(scope="session")
def llava(tiny_model):
    return tiny_model("llava")


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    return SimpleNamespace(root=(root := tmp_path_factory.mktemp("published")), parts=save_all(root))


@pytest.fixture
def images(tmp_path):
    folder = tmp_path / "images"
    folder.mkdir()
    for seed, (name, size) in enumerate({"a.png": (60, 44), "b.png": (30, 70), "c.png": (48, 48)}.items()):
        picture(seed, size).save(folder / name)
    return folder


@pytest.fixture
def ingested(tmp_path, images):
    """Ingests records, a file's bytes or paths, and returns the run with the counts in `done`."""

    def run_ingest(content=None, max_rejected=1, **settings):
        data, run = tmp_path / "data.json", Run(tmp_path / "run")
        data.write_bytes(content) if isinstance(content, bytes) else write_json(data, content)
        run.done = ingest(run, IngestSettings(**{"data": data, "images": images} | settings, max_rejected=max_rejected))
        return run

    return run_ingest


@pytest.fixture
def score(tmp_path, images, idefics3):
    """Scores records with a tiny model, and returns the run with the counts in `done`."""

    def scored(records=MIXED, model=idefics3, out="run [1]", settings=None, **options):
        run = Run(tmp_path / out)
        data = write_json(tmp_path / "records.json", records)
        on_cpu = {"model.device": "cpu", **(settings or {})}
        run.done = visgain.score(data, images, run.root, model=model, settings=on_cpu, **options)
        return run

    return scored


@pytest.fixture
def score_and_mask(score):
    """As `score`, with an arm `vig` that drops records and masks tokens even for a random model."""

    def run_selection(*args, **options):
        run = score(*args, **options)
        visgain.select(run.root, settings=VIG_RULE)
        return run

    return run_selection


@pytest.fixture
def flash_calls(monkeypatch):
    """Makes models take the flash attention path on a CPU, and returns the query count of each call."""
    monkeypatch.setattr("visgain.models.loading.supports_flash_attention", lambda *_: True)
    with register_flash_reference() as query_counts:
        yield query_counts


@pytest.fixture
def serve():
    """Starts a server on loopback for a function from a request to its reply."""
    with ExitStack() as servers:
        yield lambda respond: servers.enter_context(serving(respond))


@pytest.fixture
def assets(tmp_path):
    folder = tmp_path / "assets"
    folder.mkdir()
    for name, text in RUBRICS.items():
        (folder / name).write_text(text)
    return folder


@pytest.fixture(scope="session")
def finished(tmp_path_factory, idefics3):
    """A workspace in git, where the pipeline has run with a tiny model."""
    workspace = tmp_path_factory.mktemp("pipeline") / "work space"
    subprocess.run(["git", "init", "--quiet", workspace], check=True)
    visgain.init(workspace, settings=small_demo(idefics3))
    assert repro(workspace) == STAGES
    commit(workspace)
    return workspace


@pytest.fixture
def workspace(finished, tmp_path):
    """A copy that a test may change."""
    return shutil.copytree(finished, tmp_path / "copy", symlinks=True)


@pytest.fixture
def page():
    """Of a headless Chromium. The test fails if it asks for anything that is not on this machine."""
    from playwright.sync_api import expect, sync_playwright  # a GPU host may lack it

    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium on the PATH")
    quiet = ["gpu", "quic", "background-networking", "component-update", "sync"]
    asked = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=[f"--disable-{name}" for name in quiet])
        context = browser.new_context(viewport={"width": 1400, "height": 1000})
        context.set_default_timeout(120_000)
        expect.set_options(timeout=60_000)
        context.on("request", lambda request: asked.append(request.url))
        yield context.new_page()
        browser.close()
    assert [url for url in asked if not url.startswith(("file:", "data:", "blob:", "http://127.0.0.1:"))] == []
