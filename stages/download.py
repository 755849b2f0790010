from visgain.evaluation.benchmark import load_benchmark
from visgain.evaluation.downloads import copy_download, download_data
from visgain.layout import DOWNLOADS
from visgain.settings import Settings
from visgain.stage import run_stage


def download(settings: Settings, name: str) -> dict[str, int]:
    benchmark = load_benchmark(name)
    folder = download_data(settings.download[name], benchmark.hub, benchmark.hub_files)
    print(f"Revision {folder.name}")
    return copy_download(folder, DOWNLOADS / name)


run_stage(download)
