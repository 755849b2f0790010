"""One rank of those that `launch` starts. It reads its job from a folder, and leaves its results there."""

import json
import sys
import traceback
from pathlib import Path

import torch

from visgain.errors import VisgainError
from visgain.models.loading import pick_device
from visgain.models.memory import is_out_of_memory
from visgain.processes import rank_and_count
from visgain.settings import parse_settings
from visgain.startup import collect_garbage_less
from visgain.storage import write_json
from visgain.training.course import Course
from visgain.training.ranks import PATIENCE, backend_of
from visgain.training.train import train_course


def main(folder: Path) -> None:
    job, (rank, count) = json.loads((folder / "job.json").read_bytes()), rank_and_count()
    settings = parse_settings(job["settings"])
    try:
        store = torch.distributed.FileStore(str(folder / "meeting"), count)
        backend = backend_of(pick_device(settings.base_model)[0])
        torch.distributed.init_process_group(backend, store=store, rank=rank, world_size=count, timeout=PATIENCE)
        with (folder / "losses").open("ab", buffering=0) as losses:
            done = train_course(Course(**job["course"]), settings, lambda loss: losses.write(b"%r\n" % loss))
    except Exception as error:
        kind = "expected" if isinstance(error, VisgainError | OSError) else "ours"
        message = str(error) if kind == "expected" else traceback.format_exc()
        write_json(
            folder / f"fault-{rank}.json", {"kind": "memory" if is_out_of_memory(error) else kind, "message": message}
        )
        sys.exit(1)
    if rank == 0:
        write_json(folder / "done.json", done)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    collect_garbage_less()
    main(Path(sys.argv[1]))
