"""Will it fit? Play briefly, and extrapolate."""

import re
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from sb3buf.codecs.options import CODEC_OPTIONS, OPTIONS, resolve_keys
from sb3buf.io.scratch import free_space, is_in_memory
from sb3buf.storage.budget import Budget, available_memory, checked_directory, format_bytes
from sb3buf.storage.fields import Fields
from sb3buf.storage.inputs import check_count

DISK_FACTOR = 1.25  # files also hold some frames that have been overwritten
_ACCEPTED = OPTIONS | {"optimize_memory_usage"}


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
        return self.expected <= self.available if self.directory is None else self._fits_with_directory

    @property
    def _fits_with_directory(self) -> bool:
        return self.expected - self.frames <= self.available and self.frames * DISK_FACTOR <= self.disk_available

    def __str__(self) -> str:
        def verdict(size: int, fits: bool) -> str:
            return f"{format_bytes(size):>10}  {'fits' if fits else 'does not fit'}"

        text = (
            f"Observations of {self.buffer_size:,} transitions\n"
            f"  sb3buf    {verdict(self.expected, self.fits)} ({self.codec})\n"
            f"  stock SB3 {verdict(self.uncompressed, self.uncompressed <= self.available)}\n"
            f"  available {format_bytes(self.available):>10}"
        )
        if self.directory is None and (self.fits or not self.frames):
            return text
        place = "directory= in the current folder" if self.directory is None else f"directory={self.directory!r}"
        return (
            f"{text}\nWith {place}, it {'fits' if self._fits_with_directory else 'does not fit'}: it takes "
            f"{format_bytes(self.expected - self.frames)} of memory, and up to "
            f"{format_bytes(self.frames * DISK_FACTOR)} of the {format_bytes(self.disk_available)} free on that disk."
        )

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


def estimate(
    env: Any, buffer_size: int, *, rollout: bool = False, transitions: int = 3000, seed: int = 0, **options: Any
) -> Estimate:
    """Play random actions, and work out what a full buffer would hold for observations.

    :param env: a VecEnv, or a Gymnasium env or vector env, which is reset and left open; or an id. An Atari id gets
        SB3's usual preprocessing and a stack of four.
    :param buffer_size: transitions in all, which for a rollout buffer is ``n_steps × n_envs``.
    :param rollout: estimate a rollout buffer, which has no ``next_obs``, instead of a replay buffer.
    :param transitions: how many to play.
    :param seed: for the env and the actions.
    :param options: any of those in docs/arguments.md.
    :return: an :class:`Estimate`.
    """
    from gymnasium.vector import VectorEnv
    from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, unwrap_vec_normalize

    from sb3buf.buffers.spaces import observation_items
    from sb3buf.envs.play import play, play_vector

    check_count(buffer_size, "buffer_size")
    check_count(transitions, "transitions")
    for name in options:
        if name not in _ACCEPTED:
            raise TypeError(
                f"estimate takes no {name}. Of a buffer's arguments, it takes those that concern observations: "
                + ", ".join(sorted(_ACCEPTED))
            )
    storage = resolve_keys(**{name: options[name] for name in CODEC_OPTIONS if name in options})
    directory = checked_directory(options.get("directory"))
    if directory is not None and is_in_memory(directory):  # the frames would stay in memory
        directory = None
    max_bytes = Budget(options.get("max_bytes")).max_bytes
    decode_on = options.get("decode_on", "cpu")
    if decode_on not in ("cpu", "gpu"):
        raise ValueError(f"decode_on must be 'cpu' or 'gpu', not {decode_on!r}")
    with ExitStack() as cleanup:
        if isinstance(env, str):
            env = cleanup.enter_context(closing(_make(env, seed)))
        venv: Any = env if isinstance(env, VecEnv | VectorEnv) else DummyVecEnv([lambda: env])
        if normalizer := unwrap_vec_normalize(venv):
            # A replay buffer holds raw observations; and random play must not shift the user's statistics.
            cleanup.callback(vars(normalizer).update, training=normalizer.training, norm_obs=normalizer.norm_obs)
            normalizer.training, normalizer.norm_obs = False, normalizer.norm_obs and rollout
        envs, columns = venv.num_envs, 1 if rollout else 2
        steps = max(transitions // envs, 64)
        of_gymnasium = isinstance(venv, VectorEnv)
        space = venv.single_observation_space if of_gymnasium else venv.observation_space
        fields = Fields(observation_items(space), (steps, envs, columns), storage, None)
        if decode_on == "gpu":  # `auto` then chooses among fewer codecs
            from sb3buf.gpu.support import CODECS

            fields.suit_device(CODECS)
        written = _store(play_vector(venv, steps, seed) if of_gymnasium else play(venv, steps, seed), fields)

    rows = max(buffer_size // envs, 1)
    stock_columns = 1 if options.get("optimize_memory_usage") else columns
    uncompressed = rows * envs * stock_columns * fields.item_bytes
    fixed = sum(store.nbytes - store.written - store.index_bytes for store in fields.stores.values())
    per_row = (fields.budget.plain_bytes + sum(store.index_bytes for store in fields.stores.values())) / steps
    codecs = ", ".join(dict.fromkeys(store.describe() for store in fields.stores.values())) or "plain"
    frames = int(extrapolate(written, rows - 1))
    expected, disk = int(max(fixed, 0) + frames + per_row * rows), free_space(directory or ".")
    available = available_memory()
    if max_bytes is not None:
        available = min(available, max_bytes)
    return Estimate(int(buffer_size), expected, uncompressed, available, codecs, frames, directory, disk)


def extrapolate(written: Sequence[int], step: float) -> float:
    """The bytes written up to a step, given those up to each of the first few."""
    # The first third is left out of the rate, because dictionaries fill fastest at the start.
    first, last = len(written) // 3, len(written) - 1
    rate = (written[last] - written[first]) / (last - first)
    return float(np.interp(step, range(len(written)), written)) + rate * max(step - last, 0)


def _make(env_id: str, seed: int) -> Any:
    import gymnasium

    from sb3buf import envs

    if game := re.fullmatch(r"ALE/(\w+)-v\d|(\w+)NoFrameskip-v\d", env_id):
        return envs.make_atari(game[1] or game[2], seed=seed)
    try:
        return gymnasium.make(env_id)
    except gymnasium.error.UnregisteredEnv as error:
        raise ValueError(f"unknown env {env_id!r}: {error} An Atari id looks like PongNoFrameskip-v4.") from None


def _store(steps: Iterable[tuple[Any, ...]], fields: Fields) -> list[int]:
    """The bytes written up to each step."""
    from sb3buf.buffers.nests import flatten

    written = []
    for position, step in enumerate(steps):
        rows = (fields.conform(flatten(it), "obs") for it in step[: fields.columns])
        fields.commit(position, fields.prepare(*rows))
        written.append(sum(store.written for store in fields.stores.values()))
    return written
