"""What a replay buffer holds for each transition, with stock SB3 and with sb3buf."""

from collections.abc import Sequence

from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv

from sb3buf.buffers.sb3.replay import CompressedReplayBuffer
from sb3buf.envs import ATARI_GAMES, workload
from sb3buf.envs.play import play
from sb3buf.lab._measuring import progress_bar
from sb3buf.lab._table import Table
from sb3buf.lab.text import format_ratio
from sb3buf.storage.budget import format_bytes
from sb3buf.storage.inputs import check_count

_STAGES = {"each frame once": "none", "each frame once, zstd": "zstd3", "each frame once, auto": "auto"}


def replay_table(games: Sequence[str] = ATARI_GAMES, steps: int | None = None, progress: bool = False) -> Table:
    """Bytes of observations for each transition of the Atari workload. ``sizes`` has ours, by game.

    :param steps: for each of the four envs; by default the whole workload's 10,000.
    :param progress: show a bar, if stderr is a terminal.
    """
    if isinstance(games, str) or not games:
        raise ValueError(f"games must be a list of at least one game, not {games!r}")
    streams = {game: workload(game, steps) for game in games}  # a misspelt name fails before the wait
    rows = []
    sizes = {}
    for game, stream in streams.items():
        count = len(stream) * stream.n_envs
        buffer = CompressedReplayBuffer(count, stream.observation_space, stream.action_space, "cpu", stream.n_envs)
        for transition in progress_bar(stream, game, progress):
            buffer.add(*transition)
        report = buffer.memory_report()
        sizes[game] = report.stored / count
        stock = report.uncompressed // count
        rows.append((game, f"{stock:,} B", f"{sizes[game]:,.0f} B", format_ratio(report.ratio), report.codec))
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
    check_count(steps, "steps")
    count = steps * env.num_envs
    arguments = count, env.observation_space, env.action_space, "cpu", env.num_envs
    buffers = {name: CompressedReplayBuffer(*arguments, compression_method=method) for name, method in _STAGES.items()}
    for transition in play(env, steps, seed):
        for buffer in buffers.values():
            buffer.add(*transition)

    stock = buffer.memory_report().uncompressed
    stages = [("stock SB3", stock, "plain")]
    if isinstance(env.observation_space, spaces.Box):  # SB3's optimize_memory_usage does not take a Dict
        stages.append(("next_obs shared", stock // 2, "plain"))
    for name, buffer in buffers.items():
        stages.append((name, buffer.observation_nbytes, buffer.memory_report().codec))

    rows = []
    sizes = {}
    for name, held, codec in stages:
        sizes[name] = held / count * 1_000_000
        rows.append((name, f"{held / count:,.0f} B", format_bytes(sizes[name]), format_ratio(stock / held), codec))
    note = f"Everything held for observations after {count:,} transitions of random play, and that scaled to a million."
    return Table(["Storage", "A transition", "A million", "Ratio", "Stored as"], rows, note, sizes, title=title)
