"""Will it fit? Store a sample of observations for real, and extrapolate."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv

from sb3buf import envs
from sb3buf.buffers.nests import Nest, flatten
from sb3buf.buffers.spaces import observation_items
from sb3buf.codecs.options import OPTIONS, Options
from sb3buf.envs.play import play, play_vector
from sb3buf.io.scratch import free_space, is_in_memory
from sb3buf.storage.budget import Budget, available_memory, checked_directory, format_bytes
from sb3buf.storage.fields import Fields
from sb3buf.storage.inputs import check_count

DISK_FACTOR = 1.25  # files also hold some frames that have been overwritten
_FEWEST_STEPS = 64


class Forecast:
    """The size of a buffer, extrapolated from the steps that are added to some empty fields.

    :ivar written: the bytes of frames that had been written at the start, and after each step.
    """

    def __init__(self, fields: Fields) -> None:
        self._fields = fields
        self._stores = fields.stores.values()
        self.written = [0]

    @property
    def codec(self) -> str:
        """How the frames are stored, in words."""
        codecs = dict.fromkeys(store.describe() for store in self._stores)
        if not codecs:
            return "plain"
        return ", ".join(codecs)

    def add(self, *observations: Nest) -> None:
        """Store a step of every env: ``obs``, and with two columns ``next_obs``."""
        fields = self._fields
        rows = [fields.conform(flatten(batch), "obs") for batch in observations]
        fields.commit(len(self.written) - 1, fields.prepare(*rows))
        parts = [part for store in self._stores for part in store.parts]
        self.written.append(sum(part.housekeeper.first_written for part in parts))

    def frame_bytes(self, rows: int, envs: int) -> int:
        """The bytes of the frames of that many steps."""
        steps = rows * envs / self._fields.envs
        stored = len(self.written) - 1
        # The first third is left out of the rate, because dictionaries fill fastest at the start.
        warm_up = stored // 3
        rate = (self.written[-1] - self.written[warm_up]) / (stored - warm_up)
        return int(np.interp(steps, range(stored + 1), self.written) + rate * max(steps - stored, 0))

    def total_bytes(self, rows: int, envs: int, stack: int = 1, columns: int = 1) -> int:
        """All that a buffer would hold for its observations.

        :param stack: how many of the added items a stacked one has. Each is still stored once.
        :param columns: 2 if the buffer has ``next_obs`` and the added steps have none.
        """
        fields = self._fields
        frames = self.frame_bytes(rows + columns - 1, envs)
        # Each slot has its references, and its items that stay plain.
        parts = [part for store in self._stores for part in store.parts]
        in_slots = fields.budget.plain_bytes + sum(part.index.by_slot.nbytes for part in parts)
        writing = [part for store in self._stores for part in store.writing_parts]
        # Each env has its newest item uncompressed, and an open segment with some room left.
        newest = sum(part.pipeline.shared.nbytes for part in writing if part.pipeline)
        slack = sum(part.streams.tail_slack() for part in parts)
        # What remains is tables and workspaces, which do not grow.
        fixed = max(fields.nbytes - in_slots - self.written[-1] - slack - fields.envs * newest, 0)
        for_slots = rows * envs * columns * in_slots // (fields.rows * fields.envs)
        for_envs = envs * stack * newest + min(envs * slack // fields.envs, frames)
        return fixed + frames + for_slots + for_envs


@dataclass(frozen=True)
class Estimate:
    """What :func:`estimate` found for the observations of a full buffer. Print it for a summary."""

    buffer_size: int  #: The transitions in the full buffer.
    expected: int  #: The bytes that sb3buf's buffer is expected to take.
    uncompressed: int  #: The bytes that SB3's buffer takes.
    available: int  #: The bytes that this process can still get, or ``max_bytes`` if that is less.
    codec: str  #: How the frames were stored, in words.
    frames: int = 0  #: The part of ``expected`` that a directory takes out of memory.
    directory: str | None = None  #: The one that was asked about.
    disk_available: int = 0  #: The bytes that are free there, or else in the current folder.

    @property
    def fits(self) -> bool:
        """Whether the expected size is within the available memory, and with a directory, its disk's room."""
        if self.directory is None:
            return self.expected <= self.available
        return self._fits_with_directory()

    def _fits_with_directory(self) -> bool:
        return self.expected - self.frames <= self.available and self.frames * DISK_FACTOR <= self.disk_available

    def __repr__(self) -> str:
        text = (
            f"Observations of {self.buffer_size:,} transitions\n"
            f"  sb3buf    {format_bytes(self.expected):>10}  {_verdict(self.fits)} ({self.codec})\n"
            f"  stock SB3 {format_bytes(self.uncompressed):>10}  {_verdict(self.uncompressed <= self.available)}\n"
            f"  available {format_bytes(self.available):>10}"
        )
        if self.directory is not None:
            argument = f"directory={self.directory!r}"
        elif self.frames and not self.fits:
            argument = "directory= in the current folder"
        else:
            return text
        return (
            f"{text}\nWith {argument}, it {_verdict(self._fits_with_directory())}: it takes "
            f"{format_bytes(self.expected - self.frames)} of memory, and up to "
            f"{format_bytes(self.frames * DISK_FACTOR)} of the {format_bytes(self.disk_available)} free on that disk."
        )


def _verdict(fits: bool) -> str:
    return "fits" if fits else "does not fit"


def estimate(
    env: Any,
    buffer_size: int,
    *,
    rollout: bool = False,
    transitions: int = 3000,
    seed: int = 0,
    optimize_memory_usage: bool = False,
    **options: Any,
) -> Estimate:
    """Play random actions, and work out what a full buffer would hold for observations.

    :param env: a VecEnv, or a Gymnasium env or vector env, which is reset and left open; or an id. An Atari id gets
        SB3's usual preprocessing and a stack of four.
    :param buffer_size: transitions in all, which for a rollout buffer is ``n_steps × n_envs``.
    :param rollout: estimate a rollout buffer, which has no ``next_obs``, instead of a replay buffer.
    :param transitions: how many to play.
    :param seed: for the env and the actions.
    :param optimize_memory_usage: compare with a stock buffer that has this option, which halves it.
    :param options: any of those in docs/arguments.md.
    :return: an :class:`Estimate`.
    """
    from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, unwrap_vec_normalize

    check_count(buffer_size, "buffer_size")
    check_count(transitions, "transitions")
    parsed = Options.parse("estimate", options, OPTIONS)
    max_bytes = Budget(parsed.max_bytes).max_bytes
    directory = checked_directory(parsed.directory)
    if directory is not None and is_in_memory(directory):  # the frames would stay in memory
        directory = None
    folder = "." if directory is None else directory

    columns = 1 if rollout else 2
    with ExitStack() as cleanup:
        if isinstance(env, str):
            env = cleanup.enter_context(closing(_make(env, seed)))
        venv: Any = env
        if not isinstance(env, VecEnv | VectorEnv):
            venv = DummyVecEnv([lambda: env])
        normalizer = unwrap_vec_normalize(venv)
        if normalizer:
            # Random play must not shift the user's statistics, and a replay buffer holds raw observations.
            cleanup.callback(setattr, normalizer, "training", normalizer.training)
            cleanup.callback(setattr, normalizer, "norm_obs", normalizer.norm_obs)
            normalizer.training = False
            normalizer.norm_obs &= rollout

        steps = max(transitions // venv.num_envs, _FEWEST_STEPS)
        played: Iterator[tuple]
        if isinstance(venv, VectorEnv):
            space = venv.single_observation_space
            played = play_vector(venv, steps, seed)
        else:
            space = venv.observation_space
            played = play(venv, steps, seed)
        fields = Fields(observation_items(space), (steps, venv.num_envs, columns), parsed.compression, None)
        if parsed.decode_on == "gpu":  # `auto` then chooses among fewer codecs
            from sb3buf.gpu.support import CODECS

            fields.suit_device(CODECS)
        forecast = Forecast(fields)
        for step in played:
            forecast.add(*step[:columns])

    rows = max(buffer_size // fields.envs, 1)
    stock_columns = 1 if optimize_memory_usage else columns
    available = available_memory()
    if max_bytes is not None:
        available = min(available, max_bytes)
    return Estimate(
        buffer_size=int(buffer_size),
        expected=forecast.total_bytes(rows, fields.envs),
        uncompressed=rows * fields.envs * stock_columns * fields.item_bytes,
        available=available,
        codec=forecast.codec,
        frames=forecast.frame_bytes(rows, fields.envs),
        directory=directory,
        disk_available=free_space(folder),
    )


def _make(env_id: str, seed: int) -> Any:
    for pattern in (r"ALE/(\w+)-v\d", r"(\w+)NoFrameskip-v\d"):
        game = re.fullmatch(pattern, env_id)
        if game:
            return envs.make_atari(game[1], seed=seed)
    try:
        return gymnasium.make(env_id)
    except gymnasium.error.UnregisteredEnv as error:
        raise ValueError(f"unknown env {env_id!r}: {error} An Atari id looks like PongNoFrameskip-v4.") from None
