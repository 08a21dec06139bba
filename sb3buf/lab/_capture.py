"""Playing Doom to look at it, and animating that play."""

import io
import os
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import numpy as np
from PIL import Image

from sb3buf.envs import DoomEnv, DoomView
from sb3buf.extras import require
from sb3buf.lab._colours import CLASS_COLOURS
from sb3buf.lab._lazy_frames import check_positive

_FRAME_MILLISECONDS = 150
_GAP = 8
_SHOWN_WIDTH = 780


def capture(
    scenario: str | os.PathLike[str],
    steps: int = 100,
    policy: Any = None,
    seed: int = 0,
    *,
    pause: int = 0,
    **options: Any,
) -> list[DoomView]:
    """The screen, raw labels and class mask before each of ``steps`` steps, over as many episodes as that takes.

    :param policy: an SB3 model or policy, a function from an observation to an action, or None for random play.
    :param pause: after each episode, add its last moment this many times. A shot that ends an episode lands within
        a step, so an animation shows it only with a pause.
    :param options: arguments for :class:`DoomEnv`.
    """
    check_positive(steps=steps)
    if not isinstance(pause, Integral) or pause < 0:
        raise ValueError(f"pause must be a whole number, 0 or more, not {pause!r}")
    views = []
    with DoomEnv(scenario, **options) as env:
        repeats = 1
        if pause:  # a finished game has no picture, so we must look at each tic before it
            repeats, env.frame_skip = env.frame_skip, 1
        env.action_space.seed(seed)
        act = _actor(policy, env)
        obs, _ = env.reset(seed=seed)
        for _ in range(steps):
            views.append(env.view())
            action = act(obs)
            for _ in range(repeats):
                obs, _, terminated, truncated, _ = env.step(action)
                if terminated or truncated:
                    views += [env.view()] * pause
                    obs, _ = env.reset()
                    break
    return views


def _actor(policy: Any, env: DoomEnv) -> Callable[[Any], Any]:
    if policy is None:
        return lambda _: env.action_space.sample()
    if hasattr(policy, "predict"):
        return lambda obs: policy.predict(obs, deterministic=True)[0]
    if not callable(policy):
        raise TypeError(f"policy must be an SB3 model or policy, a function or None, not {policy!r:.80}")
    return policy


def animate(views: Sequence[DoomView]) -> Any:
    """The screen and the class mask of what :func:`capture` gave, as an IPython image. ``data`` is the file.

    It is an animated PNG, because some notebook viewers show no GIF.
    """
    check_views(views)
    gap = np.full((len(views[0].mask), _GAP, 3), 255, np.uint8)
    pictures = [np.hstack([view.screen, gap, CLASS_COLOURS[view.mask]]) for view in views]
    strip = Image.fromarray(np.vstack(pictures)).quantize(method=Image.Quantize.MAXCOVERAGE)  # one palette for all
    height = strip.height // len(views)
    first, *others = (strip.crop((0, top, strip.width, top + height)) for top in range(0, strip.height, height))
    file = io.BytesIO()
    first.save(file, "PNG", save_all=True, append_images=others, duration=_FRAME_MILLISECONDS)
    alt = "The game's screen, and the class mask that the agent sees"
    return require("IPython.display", "notebooks").Image(file.getvalue(), width=_SHOWN_WIDTH, alt=alt)


def check_views(views: Sequence[DoomView]) -> None:
    if not len(views) or not all(isinstance(view, DoomView) for view in views):
        raise ValueError("views must be a list of at least one DoomView, such as capture() gives")
