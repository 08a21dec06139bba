"""Make the shipped data again: ``python data/rebuild.py {recordings,runs} FOLDER``."""

import argparse
from itertools import product
from pathlib import Path

import sb3buf
from sb3buf import hub
from sb3buf.envs import workload

SEEDS = (0, 1, 2)
OTHER_VIEWS = ["rgb", ("rgb", "mask")]  # which PPO also learns from, on one scenario


def make_recordings(folder: Path) -> None:
    (folder / "recordings").mkdir(parents=True, exist_ok=True)
    for name, steps in hub.RECORDINGS.items():
        path = folder / "recordings" / f"{name}.sb3buf"
        sb3buf.save(hub.record(workload(name, steps)), path)
        print(f"{path}: {path.stat().st_size:,} bytes", flush=True)


def make_runs(folder: Path) -> None:
    for seed, task, agent in product(SEEDS, hub.TASKS, hub.AGENTS):
        print(hub.train(agent, task, seed, folder=folder, progress=True), flush=True)
        if seed != SEEDS[0]:  # one model for each agent and task keeps the package small
            (folder / "runs" / agent / task / f"seed{seed}.safetensors").unlink(missing_ok=True)

    for seed, views in product(SEEDS, OTHER_VIEWS):
        print(hub.train("ppo", "defend_the_center", seed, folder=folder, progress=True, observation=views), flush=True)
    for weights in folder.glob("runs/ppo/defend_the_center/*/*.safetensors"):
        weights.unlink()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Make the shipped data again.")
    parser.add_argument("what", choices=["recordings", "runs"])
    parser.add_argument("folder", help="where to write; 'data' replaces a checkout's files")
    args = parser.parse_args()
    if not args.folder:
        parser.error("folder must be the path of a folder, and is empty")
    folder = Path(args.folder).expanduser()
    if args.what == "recordings":
        make_recordings(folder)
    else:
        make_runs(folder)
