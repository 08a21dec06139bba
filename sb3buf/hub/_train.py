"""Training and scoring: the runs that make the hub's scores, curves and models, and ``sb3buf demo``."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import BasePolicy
from tqdm.auto import tqdm

from sb3buf.buffers import compress
from sb3buf.compiling import compile_for_masks
from sb3buf.envs import DoomEnv
from sb3buf.hub._agents import ALGORITHMS, HYPERPARAMETERS, N_ENVS, build_model, pack_policy
from sb3buf.hub._catalogue import FORMAT, Folder, agent_name, record_path, task_name, weights_path, whole_number
from sb3buf.hub._results import Curve
from sb3buf.io.places import writing

_STEPS = {"ppo": 71_680, "dqn": 51_200, "random": 1}  # about four minutes of one core
_BASIC_STEPS = 20_480
_TRAIN_POINTS = 40
_EVAL_POINTS = 5
_RECENT_EPISODES = 20
_EVAL_SEED = 1_000  # curves and scores use different episodes, the same ones in every run
_SCORE_SEED = 2_000
_DEMO_EPISODES = 20


@dataclass(frozen=True)
class Run:
    """What ``train`` found. The random agent has no policy, steps or curves."""

    agent: str  #: One of ``AGENTS``.
    task: str  #: The Doom scenario.
    seed: int  #: The seed that it was given.
    steps: int  #: The env steps of training.
    returns: np.ndarray  #: The final policy's return in each episode.
    curves: dict[str, Curve]  #: ``"train"`` and ``"eval"``, each a :class:`Curve` with one row.
    policy: BasePolicy | None  #: The final policy.

    @property
    def score(self) -> float:
        """The mean of ``returns``."""
        return float(self.returns.mean())

    def __repr__(self) -> str:
        return (
            f"{self.agent} on {self.task}, seed {self.seed}, {self.steps:,} steps: "
            f"mean return {self.score:.1f} over {len(self.returns)} episodes"
        )


def train(
    agent: str,
    env_id: str,
    seed: int = 0,
    steps: int | None = None,
    folder: Folder = None,
    episodes: int = 30,
    progress: bool = False,
) -> Run:
    """Train an agent on a Doom scenario's masks with a compressed buffer, and score it.

    On one machine, the same arguments give the same curves and weights.

    :param agent: ``"ppo"``, ``"dqn"``, or ``"random"``, which is only scored.
    :param env_id: a stock scenario, as ``"basic"`` or ``"sb3buf/basic-v0"``.
    :param steps: env steps over all four envs, by default as in the shipped runs. SB3 rounds them up to
        a whole rollout.
    :param folder: where to save the run for the ``load_*`` functions, replacing one of the same agent,
        task and seed. With None, nothing is written.
    :param episodes: how many episodes make the score. Each point of the eval curve has a fifth as many.
    :param progress: show a progress bar.
    """
    agent, task, seed = agent_name(agent), task_name(env_id), whole_number("seed", seed, 0)
    if steps is None:
        steps = _BASIC_STEPS if task == "basic" else _STEPS[agent]
    steps, episodes = whole_number("steps", steps, 1), whole_number("episodes", episodes, 1)
    path = None if folder is None else record_path(Path(folder).expanduser(), agent, task, seed)
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)  # fail now, not after the training

    if agent not in ALGORITHMS:
        run = Run(agent, task, seed, 0, evaluate(None, task, episodes, _SCORE_SEED + seed), {}, None)
    else:
        curves = _Curves(task, steps, max(episodes // 5, 1))
        with one_thread():
            model = build_model(agent, task, seed)
            learn(model, steps, progress, curves)
            returns = evaluate(model, task, episodes, _SCORE_SEED)
        run = Run(agent, task, seed, model.num_timesteps, returns, curves.result(), model.policy)
    if path:
        _save(run, path)
    return run


def learn(model: BaseAlgorithm, steps: int, progress: bool, *callbacks: BaseCallback) -> None:
    """Compress the model's buffer, train, and close its envs."""
    assert model.env is not None
    with closing(model.env):
        compile_for_masks()  # or the bar would take the compiler's pause for the pace of training
        with tqdm(total=steps, desc="Training", unit="step", disable=not progress) as bar:
            compress(model).learn(steps, [_Progress(bar), *callbacks])


def _recent_return(model: BaseAlgorithm) -> float:
    recent = [episode["r"] for episode in model.ep_info_buffer or ()][-_RECENT_EPISODES:]
    return float(np.mean(recent)) if recent else np.nan


class _Progress(BaseCallback):
    def __init__(self, bar: tqdm) -> None:
        super().__init__()
        self._bar = bar

    def _on_step(self) -> bool:
        if self._bar.update(min(self.num_timesteps, self._bar.total) - self._bar.n) and self.model.ep_info_buffer:
            self._bar.set_postfix_str(f"reward {_recent_return(self.model):.0f}")
        return True


class _Curves(BaseCallback):
    """Samples both curves at steps that depend on the run's length alone, so that seeds line up."""

    def __init__(self, task: str, steps: int, episodes: int) -> None:
        super().__init__()
        self._task, self._episodes = task, episodes
        calls = -(-steps // N_ENVS)
        self._train_at = set(np.linspace(0, calls, _TRAIN_POINTS + 1, dtype=int)[1:])
        self._eval_at = set(np.linspace(0, calls, _EVAL_POINTS + 1, dtype=int)[1:-1])
        self._points: dict[str, dict[int, float]] = {"train": {}, "eval": {}}

    def _on_step(self) -> bool:
        if self.n_calls in self._train_at:
            self._points["train"][self.num_timesteps] = _recent_return(self.model)
        if self.n_calls in self._eval_at:
            self._evaluate()
        return True

    def _evaluate(self) -> None:
        returns = evaluate(self.model, self._task, self._episodes, _EVAL_SEED)
        self._points["eval"][self.model.num_timesteps] = float(returns.mean())

    _on_training_start = _on_training_end = _evaluate

    def result(self) -> dict[str, Curve]:
        return {
            kind: Curve(np.array(list(points)), np.array([list(points.values())]))
            for kind, points in self._points.items()
        }


def _save(run: Run, path: Path) -> None:
    files = {}
    record = {
        "format": FORMAT,
        "agent": run.agent,
        "task": run.task,
        "seed": run.seed,
        "steps": run.steps,
        "hyperparameters": HYPERPARAMETERS.get(run.agent, {}),
        "versions": {name: version(name) for name in ("stable-baselines3", "torch", "vizdoom")},
        "returns": run.returns.tolist(),
        "curves": {
            # JSON has no NaN, which marks a point before the first episode has ended.
            kind: {"steps": steps.tolist(), "returns": [None if np.isnan(r) else r for r in returns[0]]}
            for kind, (steps, returns) in run.curves.items()
        },
    }
    if run.policy is not None:
        files[weights_path(path)], record["policy"] = pack_policy(run.policy)
    lines = ",\n".join(f" {json.dumps(key)}: {json.dumps(value)}" for key, value in record.items())
    with ExitStack() as stack:  # both files are written in full before either takes its name, the weights first
        for target, content in {path: f"{{\n{lines}\n}}\n".encode(), **files}.items():
            file = stack.enter_context(writing(target))
            file.write(content)
            file.flush()


def evaluate(policy: Any, env_id: str, episodes: int = 10, seed: int = 0, progress: bool = False) -> np.ndarray:
    """The return of each of ``episodes`` episodes, in the game's own units.

    ``policy`` is an SB3 model or policy, which plays its best action, or None for uniformly random play.
    No global generator is drawn from, so a training run that evaluates is the same as one that does not.
    """
    returns = np.zeros(whole_number("episodes", episodes, 1))
    rng = np.random.default_rng(whole_number("seed", seed, 0))
    starts = rng.integers(2**31, size=episodes)
    with one_thread(), DoomEnv(task_name(env_id)) as env:
        env.action_space.seed(seed)
        for episode, start in enumerate(tqdm(starts, "Playing", unit="episode", disable=not progress)):
            obs, _ = env.reset(seed=int(start))
            done = False
            while not done:
                if policy is None:
                    action = env.action_space.sample()
                else:
                    action, _ = policy.predict(obs, deterministic=True)
                obs, reward, terminated, truncated, _ = env.step(action)
                returns[episode] += float(reward)
                done = terminated or truncated
    return returns


def demo(steps: int = 15_360, seed: int = 0) -> None:
    """Train PPO on Doom's basic scenario, and print the reward before and after and the buffer's memory report."""
    steps = whole_number("steps", steps, 1)
    print(f"PPO on ViZDoom's basic scenario, from 256×144 class masks, for {steps:,} steps", flush=True)
    with one_thread():
        model = build_model("ppo", "basic", seed)
        assert isinstance(model, PPO)
        before = evaluate(model, "basic", _DEMO_EPISODES, progress=True).mean()
        learn(model, steps, progress=True)
        after = evaluate(model, "basic", _DEMO_EPISODES, progress=True).mean()
    print(f"\nMean reward over {_DEMO_EPISODES} episodes: {before:.1f} before, {after:.1f} after\n")
    print(model.rollout_buffer.memory_report())  # type: ignore[attr-defined]


@contextmanager
def one_thread() -> Iterator[None]:
    """Run torch on one thread. Sums split over threads depend on their number, and so would the weights.

    Threads also spin while they wait for each other, which stalls small batches on a busy machine.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
