"""ViZDoom as a Gymnasium environment."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3buf.envs._classes import CLASS_NAMES, class_mask
from sb3buf.envs._engine import Engine
from sb3buf.envs._scenarios import apply_config, find_config
from sb3buf.envs._wads import prepare_wads
from sb3buf.extras import require
from sb3buf.storage.inputs import check_count

_TICS_PER_SECOND = 35


class DoomView(NamedTuple):
    """One moment of the game, seen three ways."""

    screen: np.ndarray  #: The RGB screen, of (height, width, 3).
    labels: np.ndarray  #: ViZDoom's value for each pixel's object, of (height, width), for this frame only.
    mask: np.ndarray  #: Each pixel's index into ``CLASS_NAMES``, of (height, width).
    objects: dict[int, str]  #: The name of the object behind each value above 1 in ``labels``.


class DoomEnv(gym.Env[Any, Any]):
    """A headless, seeded, single-player game of Doom.

    Each ``info`` holds the scenario's game variables by name.

    :param scenario: one of ``SCENARIOS``, or the path of a ViZDoom .cfg file.
    :param observation: ``"mask"`` for uint8 classes ``(1, height, width)``, ``"rgb"`` for the screen
        ``(height, width, 3)``, or ``"dict"`` for both and the scenario's game variables.
    :param resolution: ``(width, height)``, one of those that ViZDoom offers.
    :param frame_skip: game tics per step.
    :param buttons: names such as ``"ATTACK"``; by default the scenario's on/off buttons.
    :param multi_discrete: if False, action 0 presses nothing and action ``i`` presses ``buttons[i - 1]``.
        If True, an action holds a 0 or 1 for each button.
    :param render_mode: ``"rgb_array"`` makes ``render`` return the screen.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": _TICS_PER_SECOND / 4}  # noqa: RUF012

    def __init__(
        self,
        scenario: str | os.PathLike[str] = "basic",
        observation: str = "mask",
        resolution: tuple[int, int] = (256, 144),
        frame_skip: int = 4,
        buttons: Sequence[str] | None = None,
        multi_discrete: bool = False,
        render_mode: str | None = None,
    ) -> None:
        if observation not in ("mask", "rgb", "dict"):
            raise ValueError(f"observation must be 'mask', 'rgb' or 'dict', not {observation!r}")
        check_count(frame_skip, "frame_skip")
        if render_mode not in (None, "rgb_array"):
            raise ValueError(f"render_mode must be None or 'rgb_array', not {render_mode!r}")
        self.render_mode = render_mode
        self.frame_skip = int(frame_skip)
        self.metadata = {**self.metadata, "render_fps": _TICS_PER_SECOND / self.frame_skip}
        self._observation = observation

        game = _configure(find_config(scenario), resolution, buttons)
        # The engine gives no frame when its own time limit ends an episode, so we keep the time.
        self._time_limit = game.get_episode_timeout()
        game.set_episode_timeout(0)

        self.buttons = tuple(button.name for button in game.get_available_buttons())
        self.variables = tuple(variable.name for variable in game.get_available_game_variables())
        n = len(self.buttons)
        self.action_space = spaces.MultiDiscrete([2] * n) if multi_discrete else spaces.Discrete(n + 1)
        size = game.get_screen_height(), game.get_screen_width()
        parts: dict[str, spaces.Space] = {
            "mask": spaces.Box(0, len(CLASS_NAMES) - 1, (1, *size), np.uint8),
            "rgb": spaces.Box(0, 255, (*size, 3), np.uint8),
        }
        if self.variables:
            largest = float(np.finfo(np.float32).max)
            parts["variables"] = spaces.Box(-largest, largest, (len(self.variables),), np.float32)
        self.observation_space = spaces.Dict(parts) if observation == "dict" else parts[observation]

        self._game = game
        self._engine = Engine(game)
        self._closed = False
        self._state: Any = None
        self._playing = False
        self._tics = 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if self._closed:
            raise RuntimeError("this DoomEnv is closed")
        super().reset(seed=seed)
        self._game.set_seed(int(self.np_random.integers(2**31)))
        self._game.new_episode()
        self._state = self._game.get_state()
        self._playing, self._tics = True, 0
        return self._observe(), self._info()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if self._closed:
            raise RuntimeError("this DoomEnv is closed")
        if not self._playing:
            raise gym.error.ResetNeeded("no episode is running; call reset() first")
        tics = min(self.frame_skip, self._time_limit - self._tics) if self._time_limit else self.frame_skip
        reward = self._game.make_action(self._pressed(action), tics)
        self._tics += tics
        terminated = self._game.is_episode_finished()
        truncated = not terminated and self._tics == self._time_limit
        if not terminated:  # a finished game has no state, so its last frame is repeated
            self._state = self._game.get_state()
        self._playing = not (terminated or truncated)
        return self._observe(), float(reward), terminated, truncated, self._info()

    def view(self) -> DoomView:
        """The current screen, raw labels and class mask, whatever ``observation`` is."""
        state = self._visible_state()
        return DoomView(
            screen=state.screen_buffer.copy(),
            labels=state.labels_buffer.copy(),
            mask=class_mask(state.labels_buffer, state.labels),
            objects={label.value: label.object_name for label in state.labels},
        )

    def render(self) -> Any:
        return self._visible_state().screen_buffer.copy() if self.render_mode else None

    def close(self) -> None:
        self._closed = True
        self._engine.close()

    def _visible_state(self) -> Any:
        if self._state is None:
            raise gym.error.ResetNeeded("there is nothing to see yet; call reset() first")
        return self._state

    def _pressed(self, action: Any) -> list[int]:
        if not self.action_space.contains(action):
            raise ValueError(f"action {action!r} is not in {self.action_space}")
        if isinstance(self.action_space, spaces.Discrete):
            return [int(action == i + 1) for i in range(len(self.buttons))]
        return [int(value) for value in action]

    def _observe(self) -> Any:
        if isinstance(self.observation_space, spaces.Dict):
            return {key: self._part(key) for key in self.observation_space.spaces}
        return self._part(self._observation)

    def _info(self) -> dict[str, Any]:
        return dict(zip(self.variables, self._read_variables(), strict=True))

    def _read_variables(self) -> list[float]:
        """Ask the game itself, because it gives no state for the step that ends an episode."""
        return [self._game.get_game_variable(variable) for variable in self._game.get_available_game_variables()]

    def _part(self, key: str) -> np.ndarray:
        if key == "mask":
            return class_mask(self._state.labels_buffer, self._state.labels)[None]
        if key == "rgb":
            return self._state.screen_buffer.copy()
        return np.array(self._read_variables(), np.float32)


def _configure(config: Path, resolution: tuple[int, int], buttons: Sequence[str] | None) -> Any:
    """A ``DoomGame`` that is ready to start: the scenario's settings, then the ones we depend on."""
    vizdoom = require("vizdoom", "doom")
    if os.path.exists("_vizdoom.cfg"):
        raise ValueError(
            "ViZDoom would apply the working folder's _vizdoom.cfg over the scenario and the arguments. "
            "Move what you need of it into the .cfg that you give as scenario, and remove it"
        )
    game = vizdoom.DoomGame()
    game.set_vizdoom_path(str(Path(vizdoom.root_path, "vizdoom").absolute()))  # or ./vizdoom would come first
    apply_config(game, config)
    prepare_wads(game, Path(vizdoom.root_path), config.parent)

    offered = {
        tuple(map(int, name.removeprefix("RES_").split("X"))): member
        for name, member in vizdoom.ScreenResolution.__members__.items()
    }
    size = tuple(np.atleast_1d(resolution).tolist())
    if size not in offered:
        raise ValueError(f"resolution {resolution!r} is not a (width, height) of ViZDoom's: {list(offered)}")
    game.set_screen_resolution(offered[size])

    on_off = {name: b for name, b in vizdoom.Button.__members__.items() if vizdoom.is_binary_button(b)}
    if buttons is None:
        buttons = [button.name for button in game.get_available_buttons() if button.name in on_off]
    if isinstance(buttons, str) or not buttons or len(set(buttons)) < len(buttons):
        raise ValueError(f"{config.name} needs a list of distinct on/off buttons, and has {buttons!r}")
    for name in buttons:
        if name not in on_off:
            raise ValueError(f"{name!r} is not one of ViZDoom's on/off buttons: {', '.join(on_off)}")
    game.set_available_buttons([on_off[name] for name in buttons])

    game.set_screen_format(vizdoom.ScreenFormat.RGB24)
    game.set_labels_buffer_enabled(True)
    game.set_window_visible(False)
    game.set_mode(vizdoom.Mode.PLAYER)
    return game
