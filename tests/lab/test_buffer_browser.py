"""lab.browse on every kind of buffer. Each step's frame, action and reward hold its number."""

import gzip
import io

import numpy as np
import pytest
import torch
from gymnasium import spaces
from PIL import Image, ImageColor, ImageSequence
from stable_baselines3.common import buffers as stock

import sb3buf
from sb3buf import hub, lab
from sb3buf.lab import _tracks
from sb3buf.lab._colours import ORANGE
from sb3buf.lab._tracks import Tracks
from sb3buf.storage.budget import format_bytes

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

IMAGE, ACTIONS = spaces.Box(0, 255, (1, 32, 32), np.uint8), spaces.Discrete(200)
KEYED = spaces.Dict({"eye": IMAGE, "speed": spaces.Box(0, 255, (2,), np.float32)})
ENDS = {103, 108, 155}  # env 0 counts from 100, and env 1 from 150


def observation(space, numbers):
    if isinstance(space, spaces.Dict):
        return {key: observation(part, numbers) for key, part in space.items()}
    return np.stack([np.full(space.shape, number, space.dtype) for number in numbers])


def played(steps):
    for step in range(steps):
        numbers = np.array([100, 150]) + step
        yield numbers, np.isin(numbers, list(ENDS)), np.isin(numbers - 1, list(ENDS))


def replay(kind, space, **options):
    buffer = kind(20 + 2 * bool(options), space, ACTIONS, "cpu", 2, **options)
    for numbers, done, _ in played(12):
        buffer.add(observation(space, numbers), observation(space, numbers + 1), numbers, -numbers, done, [{}, {}])
    return buffer


def rollout(kind, space, used=False):
    buffer = kind(10 if used else 16, space, ACTIONS, "cpu", n_envs=2)
    for numbers, _, starts in list(played(12))[2:]:
        buffer.add(observation(space, numbers), numbers, -numbers, starts, torch.zeros(2), torch.zeros(2))
    if used:
        next(buffer.get())
    return buffer


def recording(space):
    buffer = sb3buf.TrajectoryBuffer({"observation": space, "action": 0, "reward": 0.0}, 2, 10)
    for numbers, done, _ in played(12):
        buffer.add_batch({"observation": observation(space, numbers), "action": numbers, "reward": -numbers}, done)
    return buffer


# Each holds steps 2 to 11.
BUFFERS = {
    "replay": lambda: replay(sb3buf.CompressedReplayBuffer, IMAGE),
    "dict replay": lambda: replay(sb3buf.CompressedReplayBuffer, KEYED),
    "stock replay": lambda: replay(stock.ReplayBuffer, IMAGE),
    "stock dict replay": lambda: replay(stock.DictReplayBuffer, KEYED),
    "stock lean replay": lambda: replay(
        stock.ReplayBuffer, IMAGE, optimize_memory_usage=True, handle_timeout_termination=False
    ),
    "rollout": lambda: rollout(sb3buf.CompressedRolloutBuffer, IMAGE),
    "used rollout": lambda: rollout(sb3buf.CompressedRolloutBuffer, IMAGE, True),
    "used dict rollout": lambda: rollout(sb3buf.CompressedRolloutBuffer, KEYED, True),
    "used stock rollout": lambda: rollout(stock.RolloutBuffer, IMAGE, True),
    "recording": lambda: recording(IMAGE),
    "dict recording": lambda: recording(KEYED),
}


def facts(view):
    return dict(zip(view.table.header, view.table.rows[0], strict=True))


def shades(file):
    return [int(np.asarray(it.convert("RGB"))[0, 0, 0]) for it in ImageSequence.Iterator(Image.open(file))]


@pytest.mark.parametrize("kind", BUFFERS)
def test_each_step_shows_its_own_frame_action_and_reward(kind):
    browser = lab.browse(BUFFERS[kind]())
    controls = browser.controls
    assert (controls["env"].max, controls["episode"].max, controls["step"].max) == (1, 2, 1)
    controls["episode"].value = 1
    controls["step"].value = controls["step"].max
    shown = facts(browser.shown)
    assert (shown["action"], shown["reward"], shown["episode ends"]) == ("108", "-108", "yes")
    assert Image.open(io.BytesIO(browser.shown.picture)).getpixel((100, 100)) == (108, 108, 108)
    controls["env"].value = 1
    assert controls["episode"].max == 1 and facts(browser.shown)["action"] == "156"
    browser.save_gif(file := io.BytesIO())
    assert shades(file) == list(range(156, 162))


def test_a_file_is_browsed_and_its_bytes_add_up(tmp_path):
    frames = np.random.default_rng(0).integers(4, size=(700, 32, 32), dtype=np.uint8)
    frames *= np.arange(32, dtype=np.uint8) < np.arange(700)[:, None, None] % 30 + 2
    stacks = np.stack([frames[:-1], frames[1:]], axis=1)
    space = spaces.Box(0, 255, (2, 32, 32), np.uint8)
    buffer = sb3buf.CompressedReplayBuffer(500, space, ACTIONS, "cpu", compression_method="gzip6")
    for step in range(698):
        buffer.add(stacks[step], stacks[step + 1], np.zeros(1), np.zeros(1), np.zeros(1), [{}])
    sb3buf.save(buffer, tmp_path / "run")
    browser = lab.browse(tmp_path / "run")
    for step in (1, 301, 303, 499):  # each brings one frame, and its 4-byte entry
        assert facts(browser.still(step=step))["bytes"] == str(len(gzip.compress(frames[step + 199], 6)) + 4)
    sizes = browser.shown.table.sizes
    assert sizes == {"observation": sb3buf.load(tmp_path / "run").observation_nbytes}
    assert f"'observation' takes {format_bytes(sizes['observation'])}" in browser.shown.table.note


def drawn_game(codec):
    """One env that loops over four frames, but for new ones at steps 30 to 49."""
    frames = np.random.default_rng(0).integers(1, 256, size=(24, 3, 16, 16), dtype=np.uint8).repeat(2, 2).repeat(2, 3)
    buffer = sb3buf.TrajectoryBuffer(frames[0], 1, 100, compression_method=codec)
    store, totals = buffer.fields.store, [(0, 0)]
    for step in range(100):
        buffer.add(frames[step - 26 if 30 <= step < 50 else step % 4], step % 7 == 6)
        totals.append((store.written, store.streams.context_bytes))
    return buffer, *np.diff(totals, axis=0).T


def charted_bytes(buffer, env=0, step=0):
    """The bytes of each step in the stretch that has this one."""
    tracks = Tracks(buffer)
    (key,) = tracks.keys
    return tracks.step_bytes(key, env, tracks.stretch(key, env, step))


def test_the_growth_of_a_dictionary_of_tiles_is_charged_to_its_step(tmp_path):
    buffer, written, learned = drawn_game("tiles")
    sb3buf.save(buffer, tmp_path / "run")
    for added in map(charted_bytes, (buffer, sb3buf.load(tmp_path / "run", mmap=True))):
        assert added[30:50] == pytest.approx(written[30:50], rel=0.01) and learned[30:50].min() > 1000
        assert added[60:].max() < learned[30:50].min()  # frames that are known add nothing to it


@pytest.mark.parametrize("codec", ["tiles", "matches", "planes", "auto"])
def test_the_chart_adds_up_to_what_the_buffer_wrote(codec):
    buffer, grown, _ = drawn_game(codec)
    assert charted_bytes(buffer).sum() == pytest.approx(grown.sum(), rel=0.25)


def test_the_chart_counts_what_auto_gains_by_a_colour_table():
    screens = sb3buf.CompressedArray.from_array(hub.load_recording("rgb").fields["observation"][:, :1])
    assert charted_bytes(screens).sum() == pytest.approx(screens.store.streams.payload_bytes(), rel=0.02)


def test_the_chart_of_a_long_buffer_reads_only_a_stretch_of_it(monkeypatch):
    frames = np.arange(2500)[:, None, None] % 32 >= np.arange(32) + np.zeros((32, 1))
    browser = lab.browse(sb3buf.TrajectoryBuffer.from_arrays(frames, env_axis=False, compression_method="gzip6"))
    lengths, watch = [], _tracks.watch_growth
    monkeypatch.setattr(_tracks, "watch_growth", lambda items, *how: lengths.append(len(items)) or watch(items, *how))
    for step in (1000, 1999, 2499):
        assert facts(browser.still(step=step))["bytes"] == str(len(gzip.compress(frames[step], 6)) + 4)
    assert lengths == [1005, 505]


def test_the_cursor_moves_through_the_plots_with_the_step():
    browser = lab.browse(recording(IMAGE))
    columns = []
    for step in range(5):
        page = np.asarray(Image.open(io.BytesIO(browser.still(episode=1, step=step).picture)))
        columns.append((page == ImageColor.getrgb(ORANGE)).all(axis=-1).sum(axis=0).argmax())
    assert np.diff(columns).min() > 50 and np.ptp(np.diff(columns)) <= 1


def test_stock_bytes_count_next_observations():
    buffer = BUFFERS["stock dict replay"]()
    shown = lab.browse(buffer).shown
    assert facts(shown)["bytes"] == "2,048" and facts(shown)["observation/speed"] == "102 102"


@pytest.mark.parametrize("space", [spaces.Discrete(200), spaces.Box(0, 255, (3,), np.float32)], ids=str)
def test_observations_that_are_no_images(space):
    assert facts(lab.browse(recording(space)).still(env=1, step=2))["observation"].startswith("154")


@pytest.mark.parametrize("wrap", [np.asarray, lambda it: sb3buf.CompressedArray.from_array(it, env_axis=False)])
def test_frames_alone_are_one_episode_whose_values_keep_their_shade(wrap):
    frames = np.linspace(0, 1, 4, dtype=np.float32)[:, None, None] + np.zeros((16, 16), np.float32)
    frames[0, 1, 1] = 1
    frames[0, 2, 2] = 0.123  # or they would be the four classes of a mask
    lab.browse(wrap(frames)).save_gif(file := io.BytesIO())
    assert shades(file) == [0, 85, 170, 255]


def test_the_button_saves_but_replaces_no_file(tmp_path):
    name, button, outcome = lab.browse(recording(IMAGE)).widget.children[-1].children
    name.value = str(tmp_path / "<b>.gif")
    button.click()
    assert shades(name.value) == [102, 103] and "Saved" in outcome.value and "<b>" not in outcome.value
    button.click()
    assert "exists already" in outcome.value


def test_what_is_not_there_is_refused(tmp_path):
    with pytest.raises(ValueError, match="empty"):
        lab.browse(sb3buf.CompressedReplayBuffer(10, IMAGE, ACTIONS, "cpu"))
    browser = lab.browse(recording(IMAGE))
    for values, cause in [({"episode": 3}, "from 0 to 2"), ({"env": 2}, "from 0 to 1"), ({"fps": 0}, "a second")]:
        with pytest.raises(ValueError, match=cause):
            browser.save_gif(tmp_path / "a.gif", **values)
    with pytest.raises(ValueError, match=r"no \.mp4 file"):
        browser.save_gif(tmp_path / "a.mp4")
    assert not list(tmp_path.iterdir())


def test_plot_sizes_takes_a_memory_report():
    buffer = BUFFERS["dict replay"]()
    axes = lab.plot_sizes(buffer.memory_report()).axes[0]
    bars = {name.get_text(): bar.get_width() for name, bar in zip(axes.get_yticklabels(), axes.patches, strict=True)}
    assert bars["eye, uncompressed"] == 2 * 20 * 1024 and bars["speed, plain"] == 2 * 20 * 8
    assert buffer.memory_report().keys["eye"].stored in bars.values() and len(bars) == 3
    assert len(lab.plot_sizes(sb3buf.CompressedReplayBuffer(9, IMAGE, ACTIONS).memory_report()).axes[0].patches) == 1


def test_fields_whose_labels_collide_are_both_shown():
    buffer = sb3buf.TrajectoryBuffer({"a": {"b": IMAGE}, "a/b": IMAGE})
    buffer.add({"a": {"b": observation(IMAGE, [1])[0]}, "a/b": observation(IMAGE, [2])[0]})
    tracks = Tracks(buffer)
    assert {key: tracks.frames(key, 0)[0].max() for key in tracks.keys} == {"['a']['b']": 1, "a/b": 2}
    assert [lab.open_frames(buffer, key=name)[0].max() for name in ("['a']['b']", "a/b")] == [1, 2]


def test_an_observation_named_reward_is_shown_beside_the_reward():
    buffer = replay(stock.DictReplayBuffer, spaces.Dict({"eye": IMAGE, "reward": KEYED["speed"]}))
    shown = facts(lab.browse(buffer).shown)
    assert (shown["observation/reward"], shown["action"], shown["reward"]) == ("102 102", "102", "-102")
    assert Tracks(buffer).series(0, range(2))["reward"].tolist() == [[-102], [-103]]


@pytest.mark.parametrize("kind", [stock.ReplayBuffer, sb3buf.CompressedReplayBuffer, sb3buf.TrajectoryBuffer])
def test_a_buffer_is_shown_as_it_was_until_its_steps_are_overwritten(kind):
    def add(numbers, done, _):
        frames = observation(IMAGE, numbers)
        if kind is sb3buf.TrajectoryBuffer:
            buffer.add_batch({"observation": frames, "done": done})
        else:
            buffer.add(frames, frames, numbers, -numbers, done, [{}, {}])

    if kind is sb3buf.TrajectoryBuffer:
        buffer = kind(spaces.Dict(observation=IMAGE, done=spaces.Box(0, 1, (), bool)), 2, 10)
    else:
        buffer = kind(20, IMAGE, ACTIONS, "cpu", 2)
    steps = list(played(11))
    for step in steps[:6]:
        add(*step)
    browser = lab.browse(buffer)
    for step in steps[6:10]:
        add(*step)
    browser.save_gif(file := io.BytesIO(), episode=1)
    assert shades(file) == [104, 105]
    add(*steps[10])
    with pytest.raises(RuntimeError, match="call it again"):
        browser.still(episode=1)


@pytest.mark.parametrize("kind", [stock.RolloutBuffer, sb3buf.CompressedRolloutBuffer])
def test_the_next_rollout_is_not_shown_with_the_actions_of_the_last(kind):
    buffer = rollout(kind, IMAGE, used=True)
    browser = lab.browse(buffer)
    buffer.reset()
    for numbers, _, starts in list(played(12))[2:]:
        buffer.add(observation(IMAGE, numbers + 1), numbers + 1, -numbers, starts, torch.zeros(2), torch.zeros(2))
    browser.save_gif(file := io.BytesIO())
    assert shades(file)[0] == int(facts(browser.still())["action"])
