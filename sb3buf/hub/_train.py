"""Training and scoring: the runs that make the hub's scores, curves and models, and ``sb3buf demo``."""

import json
import math
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import PolicyPredictor
from tqdm.auto import tqdm, trange

from sb3buf import compress
from sb3buf.compiling import compile_for_masks
from sb3buf.envs import DoomEnv
from sb3buf.envs.views import Views, view_names
from sb3buf.hub._agents import HYPERPARAMETERS, N_ENVS, build_model, pack_policy
from sb3buf.hub._runs import FORMAT, Curve, Folder, agent_name, folder_path, summary_path, task_name
from sb3buf.io.paths import open_to_write
from sb3buf.storage.inputs import check_count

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


@contextmanager
def _one_thread() -> Iterator[None]:
    """Run torch on one thread. Sums split over threads depend on their number, and so would the weights.

    Threads also spin while they wait for each other, which stalls small batches on a busy machine.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@_one_thread()
def train(
    agent: str,
    env_id: str,
    seed: int = 0,
    steps: int | None = None,
    folder: Folder = None,
    episodes: int = 30,
    progress: bool = False,
    observation: Views = "mask",
) -> Run:
    """Train an agent on a Doom scenario with a compressed buffer, and score it.

    On one machine, the same arguments give the same curves and weights.

    :param agent: ``"ppo"``, ``"dqn"``, or ``"random"``, which is only scored.
    :param env_id: a stock scenario, as ``"basic"`` or ``"sb3buf/basic-v0"``.
    :param steps: env steps over all four envs, by default as in the shipped runs. SB3 rounds them up to
        a whole rollout.
    :param folder: where to save the run for the ``load_*`` functions, replacing one of the same agent,
        task, seed and observation. With None, nothing is written.
    :param episodes: how many episodes make the score. Each point of the eval curve has a fifth as many.
    :param progress: show a progress bar.
    :param observation: the view that the agent sees, or a tuple of views, as :class:`DoomEnv` names them.
    """
    agent = agent_name(agent)
    task = task_name(env_id)
    observation = view_names(observation)
    if steps is None:
        steps = _BASIC_STEPS if task == "basic" else _STEPS[agent]
    check_count(seed, "seed", least=0)
    check_count(steps, "steps")
    check_count(episodes, "episodes")
    seed = int(seed)
    if folder is not None:
        path = summary_path(folder_path(folder), agent, task, seed, observation)
        path.parent.mkdir(parents=True, exist_ok=True)  # fail now, not after the training

    if agent == "random":
        returns = evaluate(None, task, episodes, _SCORE_SEED + seed)
        run = Run(agent, task, seed, 0, returns, {}, None)
    else:
        model = build_model(agent, task, seed, observation)
        play = partial(evaluate, model, task, observation=observation)
        with closing(model.env):  # type: ignore[type-var]
            curves = _learn_with_curves(model, steps, progress, partial(play, max(episodes // 5, 1), _EVAL_SEED))
        run = Run(agent, task, seed, model.num_timesteps, play(episodes, _SCORE_SEED), curves, model.policy)
    if folder is not None:
        _save(run, path)
    return run


@_one_thread()
def evaluate(
    policy: PolicyPredictor | None,
    env_id: str,
    episodes: int = 10,
    seed: int = 0,
    progress: bool = False,
    observation: Views = "mask",
) -> np.ndarray:
    """The return of each of ``episodes`` episodes, in the game's own units.

    ``policy`` is an SB3 model or policy, which plays its best action, or None for uniformly random play.
    No global generator is drawn from, so a training run that evaluates is the same as one that does not.
    """
    check_count(episodes, "episodes")
    check_count(seed, "seed", least=0)
    episode_seeds = np.random.default_rng(seed).integers(2**31, size=episodes).tolist()
    returns = np.zeros(episodes)
    with DoomEnv(task_name(env_id), view_names(observation)) as env:
        if getattr(policy, "observation_space", env.observation_space) != env.observation_space:
            raise ValueError(f"the policy was not made for observation={observation!r}; name the views that it saw")
        env.action_space.seed(int(seed))
        for episode in trange(episodes, desc="Playing", unit="episode", disable=not progress):
            obs, _ = env.reset(seed=episode_seeds[episode])
            done = False
            while not done:
                if policy is None:
                    action = env.action_space.sample()
                else:
                    action, _ = policy.predict(obs, deterministic=True)
                obs, reward, terminated, truncated, _ = env.step(action)
                returns[episode] += reward
                done = terminated or truncated
    return returns


@_one_thread()
def demo(steps: int = 15_360, seed: int = 0) -> None:
    """Train PPO on Doom's basic scenario, and print the reward before and after and the buffer's memory report."""
    check_count(steps, "steps")
    print(f"PPO on ViZDoom's basic scenario, from 256×144 class masks, for {steps:,} steps", flush=True)
    model = build_model("ppo", "basic", seed)
    play = partial(evaluate, model, "basic", _DEMO_EPISODES, progress=True)
    with closing(model.env):  # type: ignore[type-var]
        before = play().mean()
        _learn(model, steps, progress=True)
    after = play().mean()
    print(f"\nMean reward over {_DEMO_EPISODES} episodes: {before:.1f} before, {after:.1f} after\n")
    print(model.rollout_buffer.memory_report())  # type: ignore[attr-defined]


def _learn(model: BaseAlgorithm, steps: int, progress: bool, after_step: Callable[[], None] = lambda: None) -> None:
    """Compress the model's buffer, and train."""

    def on_step(*_: object) -> bool:
        was_redrawn = bar.update(min(model.num_timesteps, steps) - bar.n)  # SB3 finishes its last rollout
        if was_redrawn and model.ep_info_buffer:
            bar.set_postfix_str(f"reward {_recent_return(model):.0f}")
        after_step()
        return True

    compile_for_masks()  # or the bar would take the compiler's pause for the pace of training
    with tqdm(total=steps, desc="Training", unit="step", disable=not progress) as bar:
        compress(model).learn(steps, on_step)


def _learn_with_curves(
    model: BaseAlgorithm, steps: int, progress: bool, play: Callable[[], np.ndarray]
) -> dict[str, Curve]:
    """Train, and sample both curves at steps that depend on the run's length alone, so that all seeds line up.

    :param play: gives the returns of some episodes, for a point of the eval curve.
    """
    steps_per_env = math.ceil(steps / N_ENVS)
    train_at = N_ENVS * np.linspace(0, steps_per_env, _TRAIN_POINTS + 1, dtype=int)
    eval_at = N_ENVS * np.linspace(0, steps_per_env, _EVAL_POINTS + 1, dtype=int)[1:-1]
    train_points = {}
    eval_points = {0: play().mean()}

    def sample_curves() -> None:
        step = model.num_timesteps
        if step in train_at:
            train_points[step] = _recent_return(model)
        if step in eval_at:
            eval_points[step] = play().mean()

    _learn(model, steps, progress, sample_curves)
    eval_points[model.num_timesteps] = play().mean()
    return {"train": _curve(train_points), "eval": _curve(eval_points)}


def _curve(returns_by_step: dict[int, float]) -> Curve:
    steps, returns = zip(*returns_by_step.items(), strict=True)
    return Curve(np.array(steps), np.array([returns]))


def _recent_return(model: BaseAlgorithm) -> float:
    """The mean return of the latest training episodes, or NaN before the first has ended."""
    if not model.ep_info_buffer:
        return np.nan
    returns = [episode["r"] for episode in model.ep_info_buffer]
    return float(np.mean(returns[-_RECENT_EPISODES:]))


def _save(run: Run, path: Path) -> None:
    """Write a run's summary to ``path``, and its weights beside that."""
    curves = {}
    for kind, (steps, returns) in run.curves.items():
        # JSON has no NaN, which marks a point before the first episode has ended.
        numbers = [None if np.isnan(value) else value for value in returns[0]]
        curves[kind] = {"steps": steps.tolist(), "returns": numbers}
    summary = {
        "format": FORMAT,
        "agent": run.agent,
        "task": run.task,
        "seed": run.seed,
        "steps": run.steps,
        "hyperparameters": HYPERPARAMETERS.get(run.agent, {}),
        "versions": {name: version(name) for name in ("stable-baselines3", "torch", "vizdoom")},
        "returns": run.returns.tolist(),
        "curves": curves,
    }
    if run.policy is not None:
        weights, summary["policy"] = pack_policy(run.policy)

    # A file takes its name as its block ends. So both are written in full before either does, the weights first.
    with open_to_write(path) as summary_file:
        summary_file.write(json.dumps(summary, indent=1).encode())
        summary_file.flush()
        if run.policy is not None:
            with open_to_write(path.with_suffix(".safetensors")) as weights_file:
                weights_file.write(weights)
