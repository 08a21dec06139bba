"""``python -m benchmarks.doom_priorities``: the hub's DQN on a Doom task, with uniform and with prioritized replay."""

import argparse
import io
from contextlib import closing
from itertools import product
from statistics import mean
from time import process_time

import torch
from stable_baselines3 import DQN
from stable_baselines3.common.logger import Logger

import sb3buf
from benchmarks.markdown import Row, table
from sb3buf import hub

_ALGORITHMS = {"uniform": sb3buf.compressed(DQN), "prioritized": sb3buf.PrioritizedDQN}
_SEEDS = 0, 1, 2
_EPISODES, _SCORE_SEED = 30, 2_000


def run(replay: str, task: str, seed: int, steps: int) -> tuple[float, float]:
    """The mean return while learning, and that of the final policy. A seed gives both kinds the same start."""
    start, file = hub.build_model("dqn", task, seed, buffer_size=1), io.BytesIO()
    with closing(start.env) as env:
        start.save(file)
        model = _ALGORITHMS[replay].load(file, env, "cpu", buffer_size=steps, _stats_window_size=steps)
        env.seed(seed * env.num_envs)  # as build_model does
        model.set_logger(Logger(None, []))
        model.learn(steps)
    learning = mean(episode["r"] for episode in model.ep_info_buffer)
    return learning, hub.evaluate(model, task, _EPISODES, _SCORE_SEED).mean()


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.doom_priorities")
    parser.add_argument("--task", choices=hub.TASKS, default="defend_the_center")
    parser.add_argument("--steps", type=int, default=20_480)
    args = parser.parse_args()
    torch.set_num_threads(1)
    runs: dict[str, list[tuple[float, float]]] = {replay: [] for replay in _ALGORITHMS}
    for seed, replay in product(_SEEDS, _ALGORITHMS):
        start = process_time()
        runs[replay].append(run(replay, args.task, seed, args.steps))
        learning, final = runs[replay][-1]
        print(f"{replay}, seed {seed}: {learning:.2f}, then {final:.2f}; {process_time() - start:.0f} s", flush=True)

    def row(replay: str) -> Row:
        cells = {"Replay": replay}
        for kind, returns in zip(("While learning", "Final policy"), zip(*runs[replay], strict=True), strict=True):
            cells |= {kind: " / ".join(f"{it:.1f}" for it in returns), f"{kind}, mean": f"{mean(returns):.1f}"}
        return cells

    print(table(map(row, runs)))


if __name__ == "__main__":
    main()
