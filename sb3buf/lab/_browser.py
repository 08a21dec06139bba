"""A buffer's episodes, a step at a time, and where its bytes go."""

import html
import os
from bisect import bisect_right
from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, cast

import numpy as np
from PIL import Image

import sb3buf
from sb3buf.io.places import Place, is_path, writing
from sb3buf.lab._controls import Choice, number, player, text, widgets
from sb3buf.lab._panel import Panel, View
from sb3buf.lab._sheet import Cell, draw_cells, lines_for
from sb3buf.lab._sources import file_kind
from sb3buf.lab._style import png
from sb3buf.lab._table import Table
from sb3buf.lab._timelines import Timeline, buffer_timeline, episode_timeline, peak_of
from sb3buf.lab._tracks import Tracks

_WIDTH, _LEFT, _UPPER, _LOWER = 1568, 528, 400, 250  # pixels of the picture
_GIF_WIDTH = 256  # narrower frames are enlarged
_LONGEST_LISTED = 8


def browse(source: Any) -> "Browser":
    """Controls for the env, the episode and the step; shows the frame, the actions, the rewards and the bytes.

    :param source: a TrajectoryBuffer, a rollout or replay buffer (compressed or stock), or the path of a file
        from ``sb3buf.save``. Anything else that :func:`open_frames` takes is shown as one episode of frames.
    :return: a :class:`Panel`. Its ``save_gif(path, fps=10)`` saves the episode that is shown, or the one that the
        keywords ``env``, ``episode`` and ``key`` name.
    """
    if isinstance(source, str | os.PathLike) and file_kind(Path(source).expanduser()) == "sb3buf":
        source = sb3buf.load(source, mmap=True)
    return Browser(Tracks(source))


class Browser(Panel):
    """What :func:`browse` gives."""

    def __init__(self, tracks: Tracks) -> None:
        self._tracks = tracks
        self._episode_timeline = lru_cache(4)(self._draw_episode)
        self._buffer_timeline = cache(self._draw_buffer)
        controls = {
            "step": number("step", 0, 640),
            "env": number("env", tracks.envs - 1, 280),
            "episode": number("episode", 0, 380),
            "key": Choice("key", list(tracks.frames)),
        }
        controls["env"].disabled = tracks.envs == 1
        controls["key"].box.layout.display = "none" if len(tracks.frames) == 1 else None

        def fit_controls(change: Any = None) -> None:
            lengths = np.diff(tracks.cuts(controls["env"].value))
            controls["episode"].max = len(lengths) - 1  # first, since moving the step shows the episode
            controls["step"].value = 0
            controls["step"].max = lengths[controls["episode"].value] - 1

        fit_controls()
        for name in ("env", "episode"):
            controls[name].continuous_update = False
            controls[name].observe(fit_controls, "value")
        super().__init__(self._show, controls, [player(controls["step"])])
        self.widget.children[0].children += (self._seeking(),)
        self.widget.children += (self._saving(),)

    def save_gif(self, path: Place, fps: float = 10, **values: Any) -> None:
        """Save the episode that is shown. ``values`` stand in for the controls ``env``, ``episode`` and ``key``."""
        if not 0.01 <= fps <= 50:
            raise ValueError(f"a GIF plays at 0.01 to 50 frames a second, not {fps!r}")
        if is_path(path) and (suffix := Path(os.fsdecode(cast(Any, path))).suffix).lower() not in ("", ".gif"):
            raise ValueError(f"this saves a GIF and no {suffix} file, so the name must end in .gif")
        chosen = self._chosen(values)
        pictures = self._pictures(chosen["key"], chosen["env"], self._tracks.span(chosen["env"], chosen["episode"]))
        with writing(path) as file:
            next(pictures).save(file, "GIF", save_all=True, append_images=pictures, duration=1000 / fps, loop=0)

    def still(self, **values: Any) -> View:
        return super().still(**({"step": 0} if values.keys() & {"env", "episode"} else {}) | values)

    def _pictures(self, key: str, env: int, span: range) -> Iterator[Image.Image]:
        paint = self._tracks.painter(key)
        for step in span:
            image = Image.fromarray(paint(self._tracks.item(key, step, env)))
            scale = -(-_GIF_WIDTH // max(image.size))
            yield image.resize((scale * image.width, scale * image.height), Image.Resampling.NEAREST)

    def _show(self, step: int, env: int, episode: int, key: str) -> View:
        tracks = self._tracks
        span = tracks.span(env, episode)
        if not 0 <= step < len(span):
            raise ValueError(f"step must be from 0 to {len(span) - 1}, not {step}")
        frame, paint = tracks.item(key, span[step], env), tracks.painter(key)
        cell = Cell(f"Episode {episode}, step {step:,} of {len(span):,}", paint(frame), paint.legend(frame))
        upper = draw_cells([cell], lines_for(len(cell.legend)))
        scale = min((_UPPER) / upper.height, 1)
        page = Image.new("RGB", (_WIDTH, _UPPER + _LOWER), "white")
        page.paste(upper.resize((int(scale * upper.width), int(scale * upper.height))))
        page.paste(self._episode_timeline(env, span).at(step), (_LEFT, 0))
        page.paste(self._buffer_timeline(key, env).at(span[step]), (0, _UPPER))

        total, dictionaries = (it[span[step]] for it in tracks.step_bytes(key, env))
        facts = {"bytes": f"{total:,}"} | ({"of which dictionary": f"{dictionaries:,}"} if dictionaries else {})
        facts["episode ends"] = "yes" if tracks.ends[env][span[step]] else "no"
        numbers = [(name, _listed(it)) for name, it in tracks.numbers(span[step], env, _LONGEST_LISTED).items()]
        names, texts = zip(*facts.items(), *numbers, strict=True)
        note = f"{tracks.kind}: {tracks.frames[key]}. A step's bytes are what it is the first to need."
        return View(png(page), _Facts(names, [texts], note, tracks.sizes))

    def _draw_episode(self, env: int, span: range) -> Timeline:
        return episode_timeline(self._tracks.series(span, env), len(span), (_WIDTH - _LEFT, _UPPER))

    def _draw_buffer(self, key: str, env: int) -> Timeline:
        tracks, step_bytes = self._tracks, self._tracks.step_bytes(key, env).total
        return buffer_timeline(key, step_bytes, tracks.ends[env], tracks.sizes, (_WIDTH, _LOWER))

    def _seeking(self) -> Any:
        """A slider along the chart of bytes, which counts steps across episodes; and a button for that chart's peak."""
        tracks, (step, env, episode, key) = self._tracks, self.controls.values()
        slider, button = number("step of env", 0, 640), widgets.Button(description="Go to the peak")
        slider.continuous_update = False
        moving = False  # while one side moves the other, that must not answer

        def answer(move: Callable[[list[int]], None]) -> Callable[[Any], None]:
            def observer(change: Any) -> None:
                nonlocal moving
                if not moving:
                    moving = True
                    try:
                        move(tracks.cuts(env.value))
                    finally:
                        moving = False

            return observer

        @answer
        def follow(cuts: list[int]) -> None:
            slider.max, slider.value = cuts[-1] - 1, cuts[episode.value] + step.value

        @answer
        def lead(cuts: list[int]) -> None:
            episode.value = bisect_right(cuts, slider.value) - 1
            step.value = slider.value - cuts[episode.value]

        follow(None)
        for control in (step, env, episode):
            control.observe(follow, "value")
        slider.observe(lead, "value")
        button.on_click(lambda _: setattr(slider, "value", peak_of(tracks.step_bytes(key.value, env.value).total)))
        return widgets.HBox([slider, button])

    def _saving(self) -> Any:
        name, button, outcome = text("GIF file", "episode.gif"), widgets.Button(description="Save"), widgets.HTML()

        def save(button: Any) -> None:
            try:
                path = Path(name.value).expanduser().absolute()
                if path.exists():
                    raise FileExistsError(f"{path} exists already; type another name")
                self.save_gif(path)
                outcome.value = html.escape(f"Saved {path}")
            except (OSError, ValueError, RuntimeError) as error:  # Jupyter would only log it
                outcome.value = html.escape(f"Not saved: {error}")

        button.on_click(save)
        return widgets.HBox([name, button, outcome])


class _Facts(Table):
    """One row, whose columns flow on into further lines where the page is too narrow for them."""

    def _repr_html_(self) -> str:
        columns = (Table([name], [[text]])._repr_html_() for name, text in zip(self.header, *self.rows, strict=True))
        boxes = "".join(f'<div style="max-width:100%;overflow-wrap:anywhere">{it}</div>' for it in columns)
        return f'<div style="display:flex;flex-wrap:wrap">{boxes}</div><p><small>{html.escape(self.note)}</small></p>'


def _listed(values: np.ndarray) -> str:
    return " ".join(f"{it:.4g}" if isinstance(it, float) else str(it) for it in values.ravel().tolist())
