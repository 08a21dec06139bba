"""Notebooks 6 to 11, under the reader of `notebook_readers.py`."""

import csv
import re
from pathlib import Path
from urllib.parse import unquote

import h5py
import nbformat
import numpy as np
import pytest
from nbclient.exceptions import CellExecutionError
from notebook_readers import Notebook, WithWidgets, picture, stored_numbers
from notebook_support import Code, numbers, rows, text_of
from oracle import assert_same
from PIL import Image

import sb3buf
from notebooks.execute import NOTEBOOKS
from sb3buf import hub, lab
from sb3buf.buffers.nests import flatten
from sb3buf.envs import DoomEnv

pytestmark = pytest.mark.slow
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS[5:], ids=lambda path: path.stem)


FLOATS = Code("""lambda: gym.wrappers.TransformObservation(
    Catch(), lambda it: it.transpose(1, 2, 0) / np.float32(255), gym.spaces.Box(0, 1, (96, 96, 1), np.float32)
)""")
DOOM = Code('lambda: DoomEnv("basic", "dict")')
SCREENS = str(hub.data_folder() / "recordings/rgb.sb3buf")


def chart_of(reader, words):
    """An expression for the axes of the lab's chart that a cell ends with."""
    return reader.cell(words).source.splitlines()[-1] + ".axes"


def bar_names(reader, words):
    return reader.value(f"[it.get_text() for it in {chart_of(reader, words)}[0].get_yticklabels()]")


def line_names(reader, words):
    return reader.value(f"{chart_of(reader, words)}[0].get_legend_handles_labels()[1]")


def has_scale(reader, words):
    """For each picture that a cell ends with, whether a scale of greys stands beside it."""
    return reader.value(f"[bool(it.child_axes) for it in {chart_of(reader, words)}]")


def prose(path):
    """A notebook's text, without its headings and the addresses of its links."""
    cells = nbformat.read(path, as_version=4).cells
    text = "\n".join(cell.source for cell in cells if cell.cell_type == "markdown")
    return " ".join(re.sub(r"(?m)^#.*|\]\([^)]*\)", "", text).split())


def used_too_early(text):
    """The terms that occur before the place where they stand in bold, which is where they are explained."""
    for bold in re.finditer(r"\*\*(.+?)\*\*", text):
        singular = re.escape(bold[1].removesuffix("s"))
        if re.search(rf"(?i)\b{singular}s?\b", text[: bold.start()]):
            yield bold[1]


def test_a_term_that_is_used_too_early_is_found():
    assert list(used_too_early("Actors play. An **actor** is a process of **Ray**. Ray starts it.")) == ["actor"]


@each_notebook
def test_no_term_is_used_before_it_is_explained(path):
    assert not list(used_too_early(prose(path)))


@each_notebook
def test_no_exercise_leaves_it_to_the_reader_to_remember_a_figure(path):
    exercises = nbformat.read(path, as_version=4).cells[-1].source
    assert not re.findall(r"\bNote\b|\bnow\?", exercises)


class KeepsRuns:
    def test_running_all_cells_again_keeps_the_earlier_runs(self, reader):
        names = set(re.findall(r"\bmy_\w+(?=\[|\.update)", "\n".join(cell.source for cell in reader.cells)))
        assert names
        for name in names:
            (line,) = (it for it in reader.cells[1].source.splitlines() if it.startswith(f"{name} ="))
            reader.run(f"{line}\n{name}['earlier'] = 1\n{line}")
            assert reader.value(f"{name}.pop('earlier')") == 1


class TestYourOwnData(Notebook, WithWidgets, number=6):
    SMALL = (("STEPS", 20),)
    CHANGES = (
        {"make_env": FLOATS, "PATH": str(hub.data_folder() / "masks/00.png")},
        {"make_env": DOOM, "PATH": SCREENS},
    )

    def check_answer(self, reader, answer):
        of_stock, share = numbers(answer)
        spaces = "getattr(game.observation_space, 'spaces', {'': game.observation_space}).values()"
        stock = 2e6 * reader.value(f"sum(it.sample().nbytes for it in {spaces})")
        assert 100 > of_stock == pytest.approx(100 * reader.value("estimate.expected") / stock, abs=0.0051)
        folder = Path(reader.value("str(folder)"))
        with h5py.File(folder / "shared_by_notebook.h5") as file:
            raw = sum(array.nbytes for array in flatten(file).values())
        assert share == pytest.approx(100 * (folder / "stored_by_notebook.sb3buf").stat().st_size / raw, abs=0.051)

    def test_what_the_text_says_of_the_stored_ratios(self, reader):
        table = rows(text_of(reader.cell("frames = lab.open").outputs))
        ratios = {name: numbers(" ".join(cells[1:3])) for name, cells in table.items()}
        assert all(ratio <= long_run for ratio, long_run in ratios.values())  # "a short recording has a low ratio"
        assert max(ratios["rle"] + ratios["edges"]) < 2  # they "find no long runs"
        assert set(list(ratios)[:4]) == {"tiles", "matches", "planes", "auto"}
        of_stock, _ = stored_numbers(reader, "A million transitions")
        assert 100 / of_stock == pytest.approx(2 * ratios["auto"][1], rel=0.2)  # "about twice the long-run ratio"

    def test_thing_1_of_a_dict_the_screen_takes_most(self, reader):
        self.read(reader, make_env=DOOM, PATH=SCREENS)
        held = reader.value("{name: it.stored for name, it in recording.memory_report().keys.items()}")
        assert max(held, key=held.get) == "observation/rgb"

    def test_thing_2_noise_costs_every_codec_its_two_bits(self, reader):
        noise = "self.np_random.integers(4, size=(96, 96), dtype=np.uint8)"
        self.read(reader, [(".astype(np.uint8)\n", f".astype(np.uint8) + {noise}\n")])
        ratios = {name: numbers(cells[2])[0] for name, cells in rows(reader.text("frames = lab.open")).items()}
        assert 1.5 < max(ratios.values()) < 4 and ratios["tiles"] < 1.5

    def test_thing_3_a_gif_and_a_file_of_one_s_own(self, reader, tmp_path):
        stacks = np.random.default_rng(0).integers(3, size=(9, 4, 16, 20), dtype=np.uint8)
        np.savez(tmp_path / "mine.npz", obs=stacks, next_obs=stacks[::-1])
        choices = {"PATH": str(tmp_path / "mine.npz"), "KEY": "obs"}
        with pytest.raises(CellExecutionError, match="TCHW for 9 steps"):
            self.read(reader, **choices)
        for axes, shape in {"TCHW": [9, 1, 4, 16, 20], "TEHW": [9, 4, 16, 20]}.items():
            self.read(reader, **choices, AXES=axes)
            assert np.array_equal(reader.value("loaded.fields['obs'][:]"), stacks.reshape(shape))

        reader.run(f"lab.browse(recording).save_gif({str(tmp_path / 'episode.gif')!r})")
        with Image.open(tmp_path / "episode.gif") as gif:
            assert gif.n_frames == 20
        self.read(reader, PATH=str(tmp_path / "episode.gif"))
        assert reader.value("len(loaded)") == 20

    def test_the_table_and_the_report_give_the_same_masks_the_same_ratio(self, reader):
        reader.choose(**dict(self.SMALL, PATH=str(hub.data_folder() / "masks")))
        (in_the_table,) = numbers(rows(reader.text("comparison = "))["auto"][1])
        reader.text("stored = lab.open_recording")
        assert reader.value("stored.memory_report().ratio") == pytest.approx(in_the_table, rel=0.05)

    def test_depth_is_drawn_with_a_scale(self, reader, tmp_path):
        with DoomEnv("basic", "depth") as game:
            game.reset(seed=0)
            np.savez(tmp_path / "mine.npz", obs=[game.step(0)[0] for _ in range(8)])
        reader.choose(**dict(self.SMALL, PATH=str(tmp_path / "mine.npz"), AXES="TCHW"))
        reader.text("def picture")
        assert has_scale(reader, "def picture") == [True] * 4

    @pytest.mark.parametrize("layout", ["flat", "axis", "arrays", "groups"])
    def test_each_layout_of_demonstrations_goes_all_the_way(self, reader, tmp_path, layout):
        masks = np.asarray(lab.open_frames(hub.load_recording("masks"))[:480]).reshape(40, 12, 144, 256)
        numbers = np.arange(480).reshape(40, 12)
        path, choices = tmp_path / "mine.npz", {}
        if layout == "flat":
            np.savez(path, obs=np.concatenate(masks), actions=numbers.ravel(), dones=numbers.ravel() % 12 == 11)
        elif layout == "axis":
            np.savez(path, obs=masks, actions=numbers)
            choices["AXES"] = "ETHW"
        elif layout == "arrays":
            np.savez(
                path, **{f"obs_{n}": masks[n] for n in range(40)}, **{f"actions_{n}": numbers[n] for n in range(40)}
            )
        else:
            with h5py.File(path := tmp_path / "mine.hdf5", "w") as file:
                for n in range(40):
                    file.create_group(f"data/demo_{n}").update({"obs": masks[n], "actions": numbers[n]})
        self.read(reader, PATH=str(path), FOLDER=str(tmp_path / "kept"), **choices)
        assert reader.value("[*comparison.sizes][0]") in ("edges", "auto")

        saved = tmp_path / "kept/stored_by_notebook.sb3buf"
        assert saved.stat().st_size < masks.nbytes / 100
        windows = sb3buf.load(saved).sample(200, 4)
        assert (np.diff(windows["actions"]) == 1).all() and (windows["actions"][:, 0] % 12 <= 8).all()
        assert np.array_equal(windows["obs"], np.concatenate(masks)[windows["actions"]])
        with h5py.File(tmp_path / "kept/shared_by_notebook.h5") as file:
            assert np.array_equal([group["obs"] for group in file.values()], masks)

    @pytest.mark.parametrize("shape", [(), (5,), (2, 9, 12, 3)])
    def test_pairs_show_the_observation_of_any_shape_and_not_the_next(self, reader, tmp_path, shape):
        obs = np.multiply.outer(np.arange(10), np.ones(shape, int))
        with h5py.File(tmp_path / "mine.h5", "w") as file:
            file.update({"actions": np.arange(9), "next_obs/eye": obs[1:], "obs/eye": obs[:-1]})
        self.read(reader, PATH=str(tmp_path / "mine.h5"), AXES="T")
        assert reader.value("observations.reshape(32, -1)[:, 0]") == reader.value("actions[0]")

    def test_the_shared_file_has_every_step_of_every_env_of_any_nest(self, reader, tmp_path):
        def step(time):
            times = np.arange(3) + 100 * time
            return {"eye": np.tri(9, 12) * times[:, None, None], 5: (times, {"nothing": np.zeros((3, 0))})}, times

        example = {"eye": np.zeros((9, 12)), 5: (0, {"nothing": np.zeros(0)})}, 0
        recording = sb3buf.TrajectoryBuffer(example, 3, 20)
        for time in range(12):
            recording.add_batch(step(time), done=[time % 4 == 3, False, False], mask=[True, time % 2, time > 8])
        sb3buf.save(recording, tmp_path / "mine.sb3buf")
        self.read(reader, PATH=str(tmp_path / "mine.sb3buf"), FOLDER=str(tmp_path))
        with h5py.File(tmp_path / "shared_by_notebook.h5") as file:
            assert sum(len(group["1"]) for group in file.values()) == 12 + 6 + 3
            for group, episode in zip(file.values(), recording.episodes(), strict=True):
                assert_same([group["0/eye"][:], group["0/5/0"][:]], [episode[0]["eye"], episode[0][5][0]])

    def test_a_careless_codec_does_not_stop_a_comparison_of_all(self, reader):
        self.read(reader)
        assert {"slopes", "auto"} < set(
            sizes := reader.value("lab.compare(mine, max_frames=8).sizes")
        ) and "careless" not in sizes


class TestDistributed(Notebook, KeepsRuns, number=7):
    SMALL = (("STEPS", 64),)
    CHANGES = ({"SCENARIO": "my_way_home"},)

    def check_answer(self, reader, answer):
        gigabits, pace, *encoded = reader.value("[GIGABITS, PACE, actor_bytes, client_bytes]")
        games = [gigabits * 125e6 // (size * pace) for size in (144 * 256, *encoded)]
        assert numbers(answer) == [pace, gigabits, *games] and games[0] < min(games[1:])
        assert picture(reader, "game.view()")

        # The chart's legend has the answer's figures, and each line meets the cable at its figure.
        assert numbers(" ".join(reader.value("axes.get_legend_handles_labels()[1]"))) == [*games, gigabits]
        *lines, _ = reader.value("[it.get_xydata() for it in axes.lines]")
        assert [gigabits * count // traffic for (count, traffic), _ in lines] == games

    def test_thing_1_a_home_connection_carries_no_raw_game(self, reader):
        *_, raw, _, encoded = self.read(reader, SCENARIO="my_way_home", PACE=1000, GIGABITS=0.05)
        assert raw == 0 < encoded

    def test_thing_2_a_map_without_monsters_sends_less(self, reader):
        self.read(reader, SCENARIO="my_way_home")
        assert numbers(reader.text("def play"))[0] < stored_numbers(reader, "def play")[0]

        # An earlier run is put in by hand, since a real one would start Ray again.
        reader.run("my_runs['deadly_corridor, RayVecEnv'] = 347")
        bars = bar_names(reader, "lab.plot_sizes")
        assert {"deadly_corridor, RayVecEnv", "my_way_home, RayVecEnv", "my_way_home, PolicyClient"} < set(bars)


class TestRenderedFrames(Notebook, KeepsRuns, number=8):
    CHANGES = ({"RECORDING": "rgb"},)

    def check_answer(self, reader, answer):
        """Our size is counted again here, without bit planes."""
        group, axis = reader.value("[GROUP, AXIS]")
        frames = hub.load_recording(reader.value("RECORDING")).fields["observation"][:, 0].astype(int)
        errors = np.stack([np.diff(frames, axis=axis + 1, prepend=0)[1:], np.diff(frames, axis=0)])
        errors[:, :, [0, 2]] -= errors[:, :, [1]]
        signed = (errors + 128) % 256 - 128
        largest = np.where(signed < 0, -2 * signed - 1, 2 * signed).reshape(2, -1, group).max(axis=2).min(axis=0)
        bits = np.ceil(np.log2(largest + 1)).mean() + 5 / group
        png = reader.value("8 * np.mean([png_size(it) for it in frames[1:]]) / frame.size")
        assert numbers(answer) == pytest.approx([bits, 8, png], abs=0.0051)
        assert answer.splitlines()[-1] == ("Ours is smaller." if bits < png else "PNG is smaller.")
        self.check_the_text(reader)

    def check_the_text(self, reader):
        raw, rle, edges = numbers(reader.text('"edges"'))
        assert rle > raw > edges > 0.75 * raw  # "`edges` saves only a little"
        ones = reader.value("[np.mean(codes >> bit & 1) for bit in range(8)]")
        assert max(ones[6:]) < min(ones[:6])  # "the highest planes have the fewest ones"
        assert reader.value("value_bits['packed, with no prediction']") > 7  # it "saves little"

        def long_run_ratios(words):
            table = rows(reader.text(words))
            return [numbers(table[name][2])[0] for name in ("matches", "planes")]

        matches, planes = long_run_ratios('"zstd3"')
        noisy_matches, noisy_planes = long_run_ratios("noise =")
        assert matches > planes > noisy_planes
        short = {name: numbers(cells[1])[0] for name, cells in rows(reader.text('"zstd3"')).items()}
        assert short["matches"] / matches < short["planes"] / planes  # a fixed cost "pulls its Ratio down"
        assert noisy_matches / noisy_planes - 1 < (matches / planes - 1) / 2  # noise takes "much or all of that lead"

    def runs(self, reader):
        """By the name of each run on the chart, the mean error in its legend and the bits of its bars."""
        runs = {}
        for label, bits in reader.value("{it.get_label(): it.datavalues for it in axes.containers}").items():
            name, note = label.split(" (")
            runs[name] = *numbers(note), bits
        return runs

    def test_pack_gives_the_planes_of_the_example_in_the_text(self, reader):
        (text,) = (cell.source for cell in reader.notebook.cells if cell.source.startswith("## Packing"))
        codes, *planes, higher = rows(text).values()
        printed = [f"bit {bit}: {''.join(plane)}" for bit, plane in enumerate(planes)]
        assert reader.text("def pack(").splitlines() == ["width: 3", *printed]
        assert [int("".join(bits), 2) for bits in zip(higher, *planes[::-1], strict=True)] == numbers(" ".join(codes))

    def test_thing_3_on_doom_s_screens_png_wins(self, reader):
        ours, _, png = self.read(reader, RECORDING="rgb")
        assert png < ours

    def test_thing_1_larger_groups_lose(self, reader):
        middle, large = (self.read(reader, GROUP=group)[0] for group in (16, 48))
        assert stored_numbers(reader, "Our few lines")[0] <= middle < large
        names = {f"walker, from the pixel above, in groups of {group}" for group in (16, 48)}
        assert names <= set(self.runs(reader))

    def test_thing_2_the_left_neighbour_gives_smaller_errors_and_yet_wider_groups(self, reader):
        self.read(reader)
        self.read(reader, AXIS=2)
        assert not any("above" in it for it in reader.value("[*errors]"))
        runs = self.runs(reader)
        error_down, bits_down = runs["walker, from the pixel above, in groups of 8"]
        error_across, bits_across = runs["walker, from the pixel to the left, in groups of 8"]
        assert error_across < error_down and bits_across[1] > bits_down[1]

    @pytest.mark.parametrize(("step", "shown"), [(0, [0, 1]), (1, [0, 1]), (1000, [44, 45, 46, 47])])
    def test_only_steps_that_exist_are_shown(self, reader, step, shown):
        reader.choose(STEP=step)
        reader.outputs(reader.cell("def from_neighbour"))
        titles = reader.value(f"[it.get_title('left') for it in {chart_of(reader, 'np.clip(STEP')}]")
        assert titles == [f"step {it}" for it in shown]
        assert reader.value(f"np.array_equal([previous, frame], frames[{shown[-2:]}])")


class TestPrioritiesAndSequences(Notebook, KeepsRuns, number=9):
    SMALL = (("TRAINING_STEPS", 200),)
    CHANGES = ({"ALPHA": 1, "STATES": 4, "SCENARIO": "defend_the_center", "WINDOW": 3},)

    def check_answer(self, reader, answer):
        curves = reader.value("{name: [len(it) for it in runs] for name, runs in curves.items()}")
        alpha, states = reader.value("[ALPHA, STATES]")
        held, plain = reader.value("[steps.nbytes, sum(np.asarray(it).nbytes for it in steps.fields.values())]")
        *_, share = numbers(answer)
        uniform, prioritized = self.updates(answer)
        assert uniform == np.median(curves[f"{states} states, uniform"])
        assert prioritized == np.median(curves[f"{states} states, alpha {alpha}"])
        assert share == pytest.approx(100 * held / plain, abs=0.06)
        assert prioritized < uniform  # "priorities learn from a rare reward in fewer updates"
        for priority, (expected, drawn, weight) in rows(reader.text("def buffer_of")).items():
            assert numbers(drawn) == pytest.approx(numbers(expected), abs=0.5)
            assert float(weight) == pytest.approx(int(priority) ** -alpha, abs=0.006)
        every, drawn, weighted = reader.value("[*means.values()]")
        assert drawn > every and abs(weighted - every) < drawn - every  # "back near that of every window"

        # The cliff shows each state with the counts of its two arrows, which halve along the path.
        labels = [label for state in range(states) for label in (state, *[2 ** (states - 1 - state)] * 2)]
        assert numbers(" ".join(reader.value("[it.get_text() for it in axes.texts]"))) == labels

        # The frames are those of "the four with the highest priorities" in the older half.
        older = reader.value("replay.priorities[: TRAINING_STEPS // 2]")
        shown = [numbers(title)[-1] for title in reader.value("[*surprises]")]
        assert shown == pytest.approx(sorted(older, reverse=True)[:4], abs=0.051)

    def updates(self, answer):
        """How many the cliff took, with uniform draws and with priorities."""
        return numbers(" ".join(re.findall(r"([\d,]+) updates", answer)))

    def updates_with(self, reader, **choices):
        self.read(reader, **choices)
        return self.updates(reader.text("for the median seed"))

    def test_thing_2_a_rarer_reward_delays_uniform_replay_most(self, reader):
        uniform, prioritized = self.updates_with(reader, ALPHA=0.6, STATES=10)
        before = self.updates(text_of(reader.cell("for the median seed").outputs))
        assert 2 * before[1] < before[0] and uniform - before[0] > prioritized - before[1] > 0

    def test_thing_1_a_small_alpha_helps_less_and_the_earlier_curves_stay(self, reader):
        assert self.updates_with(reader, ALPHA=1)[1] < self.updates_with(reader, ALPHA=0.2)[1]
        names = {"8 states, uniform", "8 states, alpha 1", "8 states, alpha 0.2"}
        assert names <= set(line_names(reader, "lab.plot_lines"))

    def test_thing_3_longer_windows_cross_more_endings(self, reader):
        self.read(reader, ALPHA=0.2)
        self.read(reader, ALPHA=0.2, WINDOW=32)
        table = rows(reader.text("for cross in"))
        short, long = (numbers(" ".join(table[f"basic, {steps} steps"])) for steps in (8, 32))
        assert short[0] == long[0] == 0 and long[1] > short[1]


class TestLargerThanMemory(Notebook, KeepsRuns, number=10):
    SMALL = (("LAPS", 10),)
    CHANGES = ({},)

    def check_answer(self, reader, answer):
        in_memory, written, padding = numbers(answer)
        laps, more, chunk = reader.value("[LAPS, NEW_STEPS, CHUNK]")
        assert reader.value("len(steps)") == 64 * laps + more
        assert in_memory < 100 * reader.value("sizes['compressed'] / sizes['plain arrays']")
        assert more / (64 * laps + more) / 2 < written / 100 < more / (64 * laps + more) + 0.15
        assert padding == pytest.approx(100 * np.mean(np.add.outer(range(32), range(chunk)) >= 32), abs=0.06)
        assert reader.value("names") == ["offset -16, padding", "offset -8", "offset 0", "offset 8"]

        # The table accounts for the memory, and only the images are on disk.
        table = {name: numbers(" ".join(cells)) for name, cells in rows(reader.text('"On disk"')).items()}
        held = reader.value("sizes['compressed, with a directory']") / 1024
        assert sum(memory for memory, _ in table.values()) == pytest.approx(held, abs=3)
        assert [name for name, (_, disk) in table.items() if disk] == ["observation/front", "observation/wrist"]

    def test_thing_3_longer_chunks_have_more_padding(self, reader):
        assert self.read(reader, CHUNK=32)[2] > stored_numbers(reader, "are padding")[2]

    def test_states_and_actions_are_most_of_what_stays_in_the_stored_run(self, reader):
        table = rows(text_of(reader.cell('"On disk"').outputs))
        memory = {name: numbers(cells[0])[0] for name, cells in table.items()}
        assert memory["observation/state"] + memory["action"] > sum(memory.values()) / 2

    def test_thing_2_a_snapshot_writes_what_is_new(self, reader):
        assert self.read(reader)[1] < self.read(reader, NEW_STEPS=640)[1] / 2
        names = {f"10 laps and {steps} steps: the new ones" for steps in (32, 640)}
        assert names < set(bar_names(reader, "def files_in"))

    def test_thing_1_the_bar_of_the_directory_grows_least(self, reader):
        reader.choose(**dict(self.SMALL))
        reader.text("def recorded")
        before = np.array(reader.value("[*sizes.values()]"))
        reader.choose(LAPS=80)
        reader.text("def recorded")
        assert (reader.value("[*sizes.values()]") / before).argmin() == 2
        assert {"compressed, 10 laps", "compressed, 80 laps"} < set(bar_names(reader, "def recorded"))


class TestViews(Notebook, KeepsRuns, number=11):
    SMALL = (("STEPS", 60), ("UPDATES", 40), ("TRAINING_STEPS", 512))
    CHANGES = ({},)

    def check_answer(self, reader, answer):
        sizes = reader.value("sizes")
        table = rows(reader.text("def bytes_a_step"))
        assert {name: numbers(" ".join(cells[:2])) for name, cells in table.items()} == sizes
        assert sizes["screen + mask"][0] == 2 * 4 * 144 * 256
        assert sizes["screen + mask"][1] < 1.03 * (sizes["screen"][1] + sizes["mask"][1])  # "about the sum"

        assert has_scale(reader, "def record") == [False, False, True]  # the screen, the mask and depth

        link = reader.outputs(reader.cell("views.csv"))[-1].data["text/html"]
        _, *lines = csv.reader(unquote(re.search(r'utf-8,([^"]*)"', link)[1]).splitlines())
        assert {name: [int(stock), int(ours)] for name, stock, ours, *_ in lines} == sizes

        screen, mask, both = np.reshape(numbers(answer), (3, 3))
        assert [screen[2], mask[2], both[2]] == [sizes[name][1] for name in ("screen", "mask", "screen + mask")]
        assert 2 * screen[1] < min(mask[0], both[0])  # "worth far more to learning than the screen"

    def test_the_text_under_the_chart_is_true_of_the_shipped_curves(self):
        curves = (hub.load_curves(observation=it)["ppo"]["train"] for it in ("rgb", "mask", ("rgb", "mask")))
        (steps, screen), (_, mask), (_, both) = (it["defend_the_center"] for it in curves)
        early, late = steps <= 15_000, steps >= 30_000
        assert np.ptp([it.mean(axis=0)[early] for it in (screen, mask, both)], axis=0).max() < 1.5
        assert (screen.max(axis=0) < np.minimum(mask, both).min(axis=0))[late].all()
        overlap = np.maximum(mask.min(axis=0), both.min(axis=0)) <= np.minimum(mask.max(axis=0), both.max(axis=0))
        assert overlap.mean() > 0.8 and overlap[-1]

    def test_the_stored_report_has_the_codec_that_the_text_explains(self, reader):
        assert "channels 0–2: colour table + planes" in text_of(reader.cell("measured.memory_report").outputs)

    def test_thing_1_a_grey_screen_takes_more_than_a_third(self, reader):
        self.read(reader, [('# "grey screen"', '"grey screen"')])
        sizes = reader.value("sizes")
        assert 3 * sizes["grey screen"][0] == sizes["screen"][0] and 2 * sizes["grey screen"][1] > sizes["screen"][1]

    def test_thing_2_fewer_updates_find_fewer_monsters(self, reader):
        reader.choose(**dict(self.SMALL))
        reader.text("The network gets")
        reader.choose(**dict(self.SMALL, UPDATES=20))
        lines = map(numbers, reader.text("The network gets").splitlines()[:-1])
        shares = {updates: its_shares for updates, *its_shares in lines}
        assert 40 in shares  # the earlier network's line stays
        _, *stored = stored_numbers(reader, "The network gets")
        fall_of_all, fall_of_monsters = np.subtract(stored, shares[20])
        assert fall_of_monsters > max(fall_of_all, 0)

    def test_thing_3_the_earlier_run_stays_on_the_chart(self, reader):
        """The reader's TRAINING_STEPS of 30_720 only make the run longer."""
        self.read(reader)
        self.read(reader, AGENT_SEES="depth")
        assert reader.value("model.observation_space.shape") == [1, 144, 256]
        assert reader.value("axes.get_legend_handles_labels()[1]")[-2:] == ["yours: rgb+mask", "yours: depth"]
