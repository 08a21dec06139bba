"""``python -m sb3buf.hub {recordings,runs} FOLDER`` makes the shipped data again."""

import argparse
from itertools import product
from pathlib import Path

from sb3buf.hub._catalogue import AGENTS, TASKS, record_path, weights_path
from sb3buf.hub._recordings import RECORDINGS, make_recording
from sb3buf.hub._train import train

_SEEDS = (0, 1, 2)


def main() -> None:
    parser = argparse.ArgumentParser("python -m sb3buf.hub", description="Make the shipped data again.")
    parser.add_argument("what", choices=["recordings", "runs"])
    parser.add_argument("folder", type=Path, help="where to write; 'data' replaces a checkout's files")
    args = parser.parse_args()
    folder = args.folder.expanduser()
    if args.what == "recordings":
        for name in RECORDINGS:
            path = make_recording(name, folder)
            print(f"{path}: {path.stat().st_size:,} bytes", flush=True)
        return
    for seed, task, agent in product(_SEEDS, TASKS, AGENTS):
        print(train(agent, task, seed, folder=folder, progress=True), flush=True)
        if seed != _SEEDS[0]:  # one model per agent and task keeps the package small
            weights_path(record_path(folder, agent, task, seed)).unlink(missing_ok=True)


if __name__ == "__main__":
    main()
