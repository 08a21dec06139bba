"""ViZDoom as a Gymnasium environment."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3buf.envs._classes import class_mask
from sb3buf.envs._engine import start_engine
from sb3buf.envs._scenarios import Scenario, configure_game
from sb3buf.envs.views import VIEWS, Views, view_names, views_space
from sb3buf.storage.inputs import check_count

_TICS_PER_SECOND = 35

GameState = Any  # ViZDoom's own class types every buffer as optional, although ours are always there
Observation = np.ndarray | dict[str, np.ndarray]
Info = dict[str, float]  # the game variables by name


class DoomView(NamedTuple):
    """One moment of the game, seen three ways."""

    screen: np.ndarray  #: The RGB screen, of (height, width, 3).
    labels: np.ndarray  #: ViZDoom's value for each pixel's object, of (height, width), for this frame only.
    mask: np.ndarray  #: Each pixel's index into ``CLASS_NAMES``, of (height, width).
    objects: dict[int, str]  #: The name of the object behind each value above 1 in ``labels``.


class DoomEnv(gym.Env):
    """A headless, seeded, single-player game of Doom.

    Each ``info`` holds the scenario's game variables by name.

    :param scenario: one of ``SCENARIOS``, or the path of a ViZDoom .cfg file.
    :param observation: ``"mask"`` for uint8 classes or ``"depth"`` for distances, both ``(1, height, width)``;
        ``"rgb"`` for the screen, ``(height, width, 3)``; or ``"dict"`` for all three and the scenario's game variables,
        where depth is ``(height, width, 1)``.
        A tuple such as ``("rgb", "mask")`` gives those views as the channels of one array, channels first.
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
        scenario: Scenario = "basic",
        observation: Views = "mask",
        resolution: tuple[int, int] = (256, 144),
        frame_skip: int = 4,
        buttons: Sequence[str] | None = None,
        multi_discrete: bool = False,
        render_mode: str | None = None,
    ) -> None:
        self._views = VIEWS if observation == "dict" else view_names(observation)
        if render_mode not in (None, "rgb_array"):
            raise ValueError(f"render_mode must be None or 'rgb_array', not {render_mode!r}")
        check_count(frame_skip, "frame_skip")
        self.render_mode = render_mode
        self.frame_skip = int(frame_skip)
        self.metadata = {**self.metadata, "render_fps": _TICS_PER_SECOND / self.frame_skip}
        self._observation = observation

        game = configure_game(scenario, resolution, buttons)
        game.set_depth_buffer_enabled("depth" in self._views)
        # The engine gives no frame when its own time limit ends an episode, so we keep the time.
        self._time_limit = game.get_episode_timeout() or np.inf
        game.set_episode_timeout(0)
        self.buttons = tuple(button.name for button in game.get_available_buttons())
        self.variables = tuple(variable.name for variable in game.get_available_game_variables())

        if multi_discrete:
            self.action_space = spaces.MultiDiscrete([2] * len(self.buttons))
        else:
            self.action_space = spaces.Discrete(len(self.buttons) + 1)

        # The space of each part that `_observe_part` can give. SB3 takes the screen and depth for images, and
        # refuses a Dict unless all its images have their channels on the same axis.
        width, height = resolution
        parts: dict[str, spaces.Space] = {
            "mask": views_space("mask", height, width),
            "depth": spaces.Box(0, 255, (height, width, 1), np.uint8),
            "rgb": spaces.Box(0, 255, (height, width, 3), np.uint8),
        }
        if self.variables:
            largest = np.finfo(np.float32).max
            parts["variables"] = spaces.Box(-largest, largest, (len(self.variables),), np.float32)
        if observation == "dict":
            self.observation_space = spaces.Dict(parts)
        elif observation == "rgb":
            self.observation_space = parts["rgb"]
        else:
            self.observation_space = views_space(observation, height, width)

        self._game = game
        self._stop_engine = start_engine(game, self)
        self._state: GameState = None
        self._tics_left = 0.0  # in the episode, so 0 while none is running

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Observation, Info]:
        self._check_open()
        super().reset(seed=seed)
        self._game.set_seed(int(self.np_random.integers(2**31)))
        self._game.new_episode()
        self._state = self._game.get_state()
        self._tics_left = self._time_limit
        return self._observe(), self._read_variables()

    def step(self, action: int | np.ndarray) -> tuple[Observation, float, bool, bool, Info]:
        self._check_open()
        if not self._tics_left:
            raise gym.error.ResetNeeded("no episode is running; call reset() first")
        if not self.action_space.contains(action):
            raise ValueError(f"action {action!r} is not in {self.action_space}")
        pressed = np.asarray(action)
        if isinstance(self.action_space, spaces.Discrete):
            pressed = np.arange(1, len(self.buttons) + 1) == action

        tics = int(min(self.frame_skip, self._tics_left))
        reward = self._game.make_action(pressed.tolist(), tics)
        self._tics_left -= tics
        terminated = self._game.is_episode_finished()
        if terminated:  # a finished game has no state, so its last frame is repeated
            self._tics_left = 0
        else:
            self._state = self._game.get_state()
        truncated = not terminated and not self._tics_left
        return self._observe(), reward, terminated, truncated, self._read_variables()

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
        return self._observe_part("rgb") if self.render_mode else None

    def close(self) -> None:
        self._stop_engine()

    def _check_open(self) -> None:
        if not self._stop_engine.alive:
            raise RuntimeError("this DoomEnv is closed")

    def _visible_state(self) -> GameState:
        if self._state is None:
            raise gym.error.ResetNeeded("there is nothing to see yet; call reset() first")
        return self._state

    def _observe(self) -> Observation:
        if isinstance(self.observation_space, spaces.Dict):
            return {name: self._observe_part(name) for name in self.observation_space}
        if self._observation == "rgb":
            return self._observe_part("rgb")
        channels: list[np.ndarray] = []
        for name in self._views:
            part = self._observe_part(name)
            channels.extend(part if name == "mask" else part.transpose(2, 0, 1))
        return np.array(channels)

    def _observe_part(self, name: str) -> np.ndarray:
        state = self._visible_state()
        if name == "mask":
            return class_mask(state.labels_buffer, state.labels)[None]
        if name == "depth":
            return state.depth_buffer[..., None].copy()
        if name == "rgb":
            return state.screen_buffer.copy()
        return np.fromiter(self._read_variables().values(), np.float32)

    def _read_variables(self) -> Info:
        """Ask the game itself, because it gives no state for the step that ends an episode."""
        variables = self._game.get_available_game_variables()
        return {variable.name: self._game.get_game_variable(variable) for variable in variables}
