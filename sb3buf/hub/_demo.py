"""``sb3buf demo``: PPO learns Doom's basic scenario from masks in a compressed buffer."""

from stable_baselines3 import PPO

from sb3buf.hub._agents import build_model
from sb3buf.hub._evaluate import evaluate
from sb3buf.hub._names import whole_number
from sb3buf.hub._threads import one_thread
from sb3buf.hub._train import learn

_EPISODES = 20


def demo(steps: int = 15_360, seed: int = 0) -> None:
    """Train, and print the reward before and after and the rollout buffer's memory report."""
    steps = whole_number("steps", steps, 1)
    print(f"PPO on ViZDoom's basic scenario, from 256×144 class masks, for {steps:,} steps", flush=True)
    with one_thread():
        model = build_model("ppo", "basic", seed)
        assert isinstance(model, PPO)
        before = evaluate(model, "basic", _EPISODES, progress=True).mean()
        learn(model, steps, progress=True)
        after = evaluate(model, "basic", _EPISODES, progress=True).mean()
    print(f"\nMean reward over {_EPISODES} episodes: {before:.1f} before, {after:.1f} after\n")
    print(model.rollout_buffer.memory_report())  # type: ignore[attr-defined]
