"""Playing Doom to look at it: its screen, raw labels and class mask, as an animation or under a slider."""

import io
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from sb3buf.envs import CLASS_NAMES, DoomEnv, DoomView
from sb3buf.extras import needs_extra
from sb3buf.lab._colours import CLASS_COLOURS, Picture, mask_picture
from sb3buf.lab.text import check_index
from sb3buf.storage.inputs import check_count

if TYPE_CHECKING:
    from sb3buf.lab._panel import Panel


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
    check_count(steps, "steps")
    check_count(pause, "pause", least=0)
    views = []
    with DoomEnv(scenario, **options) as env:
        repeats = 1
        if pause:  # a finished game has no picture, so we must look at each tic before it
            repeats = env.frame_skip
            env.frame_skip = 1
        env.action_space.seed(seed)
        obs, _ = env.reset(seed=seed)
        for _ in range(steps):
            views.append(env.view())
            action = _act(policy, env, obs)
            for _ in range(repeats):
                obs, _, terminated, truncated, _ = env.step(action)
                if terminated or truncated:
                    views += [env.view()] * pause
                    obs, _ = env.reset()
                    break
    return views


def _act(policy: Any, env: DoomEnv, obs: object) -> Any:
    if policy is None:
        return env.action_space.sample()
    if hasattr(policy, "predict"):
        return policy.predict(obs, deterministic=True)[0]
    return policy(obs)


def animate(views: Sequence[DoomView]) -> Any:
    """The screen and the class mask of what :func:`capture` gave, as an IPython image. ``data`` is the file.

    It is an animated PNG, because some notebook viewers show no GIF.
    """
    with needs_extra("notebooks"):
        from IPython import display

    _check_views(views)
    height = len(views[0].mask)
    gap = np.full((height, 8, 3), 255, np.uint8)
    # Put all the pictures in one strip, so that they get one palette.
    pixels = np.vstack([np.hstack([view.screen, gap, CLASS_COLOURS[view.mask]]) for view in views])
    strip = Image.fromarray(pixels).quantize(method=Image.Quantize.MAXCOVERAGE)
    first, *others = (strip.crop((0, top, strip.width, top + height)) for top in range(0, strip.height, height))
    file = io.BytesIO()
    first.save(file, "PNG", save_all=True, append_images=others, duration=150)
    return display.Image(file.getvalue(), width=780, alt="The game's screen, and the class mask that the agent sees")


def scrubber(views: Sequence[DoomView]) -> "Panel":
    """A time slider and a play button over what :func:`capture` or ``DoomEnv.view`` gave."""
    # These need the notebooks extra, which capture does not.
    from sb3buf.lab._panel import Panel, View, player, slider
    from sb3buf.lab._sheet import as_png, draw_sheet

    _check_views(views)

    def show(step: int) -> View:
        check_index("step", step, len(views))
        screen, labels, mask, objects = views[step]
        names = dict(enumerate(CLASS_NAMES[:2])) | objects
        pictures = [
            Picture(f"Screen at step {step}", screen),
            mask_picture("Raw labels", labels, names),
            mask_picture("Class mask", mask, dict(enumerate(CLASS_NAMES))),
        ]
        return View(as_png(draw_sheet(pictures, 3)))

    step = slider("step", max=len(views) - 1)
    return Panel(show, {"step": step}, [player(step)])


def _check_views(views: Sequence[DoomView]) -> None:
    if not len(views) or not all(isinstance(view, DoomView) for view in views):
        raise ValueError("views must be a list of at least one DoomView, such as capture() gives")
