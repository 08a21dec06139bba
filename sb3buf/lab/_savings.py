"""What a replay buffer holds for each transition, with stock SB3 and with sb3buf."""

from collections.abc import Sequence
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer
from stable_baselines3.common.vec_env import VecEnv
from tqdm import tqdm

from sb3buf.buffers import CompressedReplayBuffer
from sb3buf.buffers.nests import flatten
from sb3buf.envs import ATARI_GAMES, workload
from sb3buf.envs.play import play
from sb3buf.lab._lazy_frames import check_positive
from sb3buf.lab._table import Table, format_ratio
from sb3buf.storage.budget import format_bytes

_MILLION = 1_000_000
_STAGES = {"each frame once": "none", "each frame once, zstd": "zstd3", "each frame once, auto": "auto"}


def replay_table(games: Sequence[str] = ATARI_GAMES, steps: int | None = None, progress: bool = False) -> Table:
    """Bytes of observations for each transition of the Atari workload. ``sizes`` has ours, by game.

    :param steps: for each of the four envs; by default the whole workload's 10,000.
    :param progress: show a bar, if stderr is a terminal.
    """
    if isinstance(games, str) or not games:
        raise ValueError(f"games must be a list of at least one game, not {games!r}")
    rows, sizes = [], {}
    for game, stream in {game: workload(game, steps) for game in games}.items():
        count = len(stream) * stream.n_envs
        buffer = CompressedReplayBuffer(count, stream.observation_space, stream.action_space, "cpu", stream.n_envs)
        for transition in tqdm(stream, game, unit="step", leave=False, disable=None if progress else True):
            buffer.add(*transition)
        stock, ours = _stock_bytes(stream), buffer.observation_nbytes / count
        rows.append((game, f"{stock:,} B", f"{ours:,.0f} B", format_ratio(stock / ours), buffer.memory_report().codec))
        sizes[game] = ours
    note = f"Bytes held for the observations of one transition, over {count:,} transitions of random play."
    return Table(["Game", "Stock SB3", "sb3buf", "Ratio", "Stored as"], rows, note, sizes)


def replay_savings(env: VecEnv, steps: int = 500, seed: int = 0, title: str = "") -> Table:
    """Play at random, and measure what each idea saves. ``sizes`` has the bytes for a million transitions.

    :param env: a VecEnv with Box or Dict observations, which is reset and left open.
    :param steps: for each env.
    :param title: the game's name, which then stays with the table and its charts.
    """
    if not isinstance(env, VecEnv) or not isinstance(env.observation_space, spaces.Box | spaces.Dict):
        raise ValueError(f"env must be a VecEnv with Box or Dict observations, not {env!r:.80}")
    check_positive(steps=steps)
    count = steps * env.num_envs
    arguments = count, env.observation_space, env.action_space, "cpu", env.num_envs
    buffers = {name: CompressedReplayBuffer(*arguments, compression_method=it) for name, it in _STAGES.items()}
    for transition in play(env, steps, seed):
        for buffer in buffers.values():
            buffer.add(*transition)

    stock = _stock_bytes(env)
    held: dict[str, tuple[float, str]] = {"stock SB3": (stock, "plain")}
    if isinstance(env.observation_space, spaces.Box):  # stock SB3 cannot do this for a Dict
        held["next_obs shared"] = (
            _stock_bytes(env, optimize_memory_usage=True, handle_timeout_termination=False),
            "plain",
        )
    held |= {name: (it.observation_nbytes / count, it.memory_report().codec) for name, it in buffers.items()}
    return Table(
        ["Storage", "A transition", "A million", "Ratio", "Stored as"],
        [
            (name, f"{size:,.0f} B", format_bytes(size * _MILLION), format_ratio(stock / size), codec)
            for name, (size, codec) in held.items()
        ],
        f"Everything held for observations after {count:,} transitions of random play, and that scaled to a million.",
        {name: size * _MILLION for name, (size, _) in held.items()},
        title=title,
    )


def _stock_bytes(env: Any, **options: Any) -> int:
    """What SB3's own buffer allocates for the observations of one transition."""
    kind: Any = DictReplayBuffer if isinstance(env.observation_space, spaces.Dict) else ReplayBuffer
    buffer = kind(1, env.observation_space, env.action_space, "cpu", **options)
    columns = [buffer.observations] if buffer.optimize_memory_usage else [buffer.observations, buffer.next_observations]
    return sum(array.nbytes for column in columns for array in flatten(column).values())
