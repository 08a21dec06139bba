"""Notebooks 1 to 5, under the reader of `notebook_readers.py`."""

import re

import numpy as np
import pytest
from nbclient.exceptions import CellExecutionError
from notebook_readers import Notebook, WithWidgets, picture, stored_numbers
from notebook_support import numbers, rows, text_of

pytestmark = pytest.mark.slow


def stored_rows(reader, words):
    """A cell's table under the notebook's own choices."""
    return rows(text_of(reader.cell(words).outputs))


def legend(reader, chart="axes"):
    return reader.value(f"[text.get_text() for text in {chart}.get_legend().get_texts()]")


class TestCapture(Notebook, WithWidgets, number=1):
    CHANGES = ({"SCENARIO": "deathmatch", "ACTION": 9},)

    def check_answer(self, reader, answer):
        classes = reader.value("len({int(value) for it in views for value in np.unique(it.mask)})")
        edges = reader.value("np.mean([np.diff(it.mask) != 0 for it in views])")
        assert self.row(reader) == [classes, pytest.approx(100 - 100 * edges, abs=0.05)]
        assert edges < 0.1  # "almost every pixel repeats its neighbour"

    def row(self, reader):
        name = "{}, action {}, {} steps".format(*reader.value("[SCENARIO, ACTION, STEPS]"))
        return numbers(" ".join(rows(reader.text("repeats ="))[name]))

    def test_thing_1_a_crowded_map_repeats_less_and_takes_more(self, reader):
        self.read(reader, SCENARIO="deathmatch", ACTION=9)
        assert reader.value("env.buttons[ACTION - 1]") == "TURN_LEFT"
        classes, repeats = self.row(reader)
        *_, usual_classes, usual_repeats = stored_numbers(reader, "repeats =")
        assert classes > usual_classes and repeats < usual_repeats
        assert numbers(reader.text("memory_report"))[0] > stored_numbers(reader, "memory_report")[0]

    def test_thing_2_the_raw_labels_change_while_the_player_stands_still(self, reader):
        self.read(reader, ACTION=0)
        assert any("," in labels for labels, _ in rows(reader.text("def listed")).values())

    def test_an_earlier_run_keeps_its_row(self, reader):
        self.read(reader, ACTION=0)
        earlier = rows(reader.text("repeats ="))
        reader.choose(ACTION=0, STEPS=2)
        later = rows(reader.text("repeats ="))
        assert later.pop("defend_the_center, action 0, 2 steps") and later == earlier


class TestCodecs(Notebook, WithWidgets, number=2):
    SMALL = (("STEPS", 16),)
    CHANGES = ({"RECORDING": "rgb"},)

    def check_answer(self, reader, answer):
        size, raw = reader.value("[len(sb3buf.codecs.get('auto').encode(frame)), frame.size]")
        assert numbers(answer) == [raw, size, pytest.approx(100 * size / raw, abs=0.05)]
        slow, fast, gain = numbers(reader.text("@njit"))
        assert slow / (fast + 0.05) - 0.5 <= gain <= slow / (fast - 0.05) + 0.5
        assert reader.value("len(find_runs.nopython_signatures)") == 1

    def explored(self, reader, **values):
        reader.choose(**dict(self.SMALL))
        reader.outputs(reader.cell("codec_explorer"))
        return dict(reader.value(f"lab.codec_explorer().still(**{values}).table.rows"))

    def test_thing_1_shorter_lengths_make_cheaper_runs(self, reader):
        short, long = (self.explored(reader, codec="rle", len_type=it) for it in ("uint8", "uint16"))
        for facts, run_bytes in ((short, 2), (long, 3)):
            assert numbers(facts["Encoded"])[0] == run_bytes * numbers(facts["Runs"])[0]
        assert numbers(short["Runs"])[0] > numbers(long["Runs"])[0]

    def test_thing_2_noise_is_kept_raw(self, reader):
        for codec in ("rle", "edges", "zstd", "tiles", "auto"):
            assert self.explored(reader, dataset="noise", codec=codec)["Ratio"] in ("0.9×", "1.0×")
        assert "raw" in self.explored(reader, dataset="noise", codec="rle")["Stored as"]

    def test_the_explorer_s_controls_and_rows_are_introduced(self, reader):
        facts = self.explored(reader)
        controls = reader.value("[control.description for control in lab.codec_explorer().controls.values()]")
        (prose,) = (cell.source for cell in reader.notebook.cells if "## The explorer" in cell.source)
        introduced = {name for names in rows(prose) for name in names.split(", ")}
        refusal = self.explored(reader, dataset="float32", elem_type="uint8")
        introduced -= {"Row", ":--"}  # the second table's heading
        assert introduced == {"Codec", *facts, *refusal, *controls}

    def sizes(self, table):
        """By the name of a row, the bytes of a frame under each codec."""
        codecs = re.findall(r"\w+", table.splitlines()[0])[1:-2]
        return {name: dict(zip(codecs, numbers(" ".join(row[:-1])), strict=True)) for name, row in rows(table).items()}

    def test_the_stored_table_shows_what_is_said_under_it(self, reader):
        moving, masks, screens = self.sizes(text_of(reader.cell("auto chose").outputs)).values()
        assert moving["edges"] == min(moving.values()) and masks["edges"] == min(masks.values())
        assert screens["matches"] < screens["auto"] < screens["zstd3"]

        reader.choose(**dict(self.SMALL))  # "a trial on a few frames is too short to show that"
        *_, short = self.sizes(reader.text("auto chose")).values()
        assert short["matches"] > short["tiles"]

    def test_thing_3_on_a_moving_screen_zstd_beats_our_three_ideas(self, reader):
        self.read(reader, RECORDING="masks")
        on_masks = rows(reader.text("def mean_size"))
        self.read(reader, RECORDING="rgb")
        both = rows(reader.text("def mean_size"))
        assert on_masks.items() <= both.items() and {name.split(":")[0] for name in both} == {"masks", "rgb"}

        raw, encoded = numbers(reader.text("def encode("))
        assert encoded > raw
        moving = self.sizes(reader.text("auto chose"))["the recording"]
        assert moving["zstd3"] < min(moving["rle"], moving["edges"], moving["tiles"])
        whole, fractions = numbers(reader.text("for values in"))[1::2]
        assert fractions < 1.1 * whole  # "hardly more"

    def test_the_first_step_is_not_compared_with_the_last(self, reader):
        self.read(reader, STEP=0)
        assert reader.value("np.array_equal([previous, frame], recorded[:2, ENV, 0])")


class TestMemoryTables(Notebook, WithWidgets, number=3):
    SMALL = (("RECORDING", "my_way_home"), ("FRAMES", 32), ("GAMES", ["Pong"]), ("STEPS", 20))
    CHANGES = ({},)

    def check_answer(self, reader, answer):
        """The rows that were built by hand are the lab's rows too."""
        sizes, game = reader.value("table.sizes"), reader.value("GAMES[0]")
        ours, stock = sizes["auto (default)"], sizes["uint8 (stock SB3)"]
        assert numbers(reader.text("stored = "))[:2] == pytest.approx([stock / 2**20, ours / 2**20], rel=0.005)
        by_hand = numbers(reader.text("game = workload("))
        assert by_hand == numbers(" ".join(rows(reader.text("atari = "))[game][:2]))

        atari, doom = rows(answer)[f"Atari: {game}"], rows(answer)[f"Doom: {reader.value('RECORDING')}"]
        frames = reader.value("frames.shape[0] * frames.shape[1]")
        self.check_million(atari, *by_hand, steps=4 * reader.value("STEPS"))
        self.check_million(doom, stock / frames, ours / frames, steps=frames)

    def check_million(self, row, stock_step, our_step, steps):
        stock, ours = 1_000_000 * stock_step, 1_000_000 * our_step + 2 * 256 * stock_step
        for cell, size in zip(row, (stock, ours), strict=False):
            unit, rounding = {"GB": (1e9, 0.051), "MB": (1e6, 1)}[cell[-2:]]
            assert numbers(cell) == [pytest.approx(size / unit, abs=rounding)]
        assert numbers(row[2]) == [pytest.approx(stock / ours, abs=0.6)]
        assert row[3] == f"extrapolated from {steps:,} steps"

    def test_a_buffer_holds_the_two_batches_that_the_answer_counts(self, reader):
        reader.choose(**dict(self.SMALL))
        reader.outputs(reader.cell("game = workload("))
        reader.run("for _ in range(3):\n    sampled = replay.sample(256)")
        assert reader.value("replay.memory_report().batch_bytes / stock_each") == pytest.approx(2 * 256, rel=0.01)

    def test_thing_1_a_longer_run_costs_less_for_each_transition(self, reader):
        self.read(reader, GAMES=["Qbert"])
        short, long = (numbers(rows(reader.text(it))["Qbert"][1])[0] for it in ("STEPS // 20", "atari = "))
        assert long < short

    def test_thing_2_on_screens_edges_falls_behind_and_the_masks_keep_their_row(self, reader):
        self.read(reader, GAMES=["Qbert"])
        earlier = rows(reader.text("def summary"))
        self.read(reader, GAMES=["Qbert"], RECORDING="rgb")
        later = rows(reader.text("def summary"))
        screens = later.pop("Doom: rgb")
        assert later == earlier
        assert numbers(screens[2]) < numbers(earlier["Doom: my_way_home"][2])  # "textured screens keep much more"

        (cell,) = (cell for cell in reader.cells if cell.source == "codecs")
        on_masks, on_screens = (list(rows(text_of(it))) for it in (cell.outputs, reader.outputs(cell)))
        assert on_masks.index("edges") < on_masks.index("zstd3")
        assert on_screens.index("edges") > on_screens.index("zstd3")
        assert on_masks[:2] == ["auto", "edges"]

    def test_thing_3_the_calculator_says_where_stock_sb3_stops_fitting(self, reader):
        reader.choose(**dict(self.SMALL, GAMES=["Qbert"], RECORDING="rgb"))
        reader.outputs(reader.cell("lab.memory_calculator"))
        reader.run("calculator = lab.memory_calculator(recording)")
        fits = [
            reader.value(f"calculator.still(buffer='replay', steps={steps!r}).table.rows[0][-1]")
            for steps in ("100", "1e9")
        ]
        assert fits == ["yes", "no"]


class TestPPO(Notebook, number=4):
    SMALL = (("SCENARIO", "defend_the_center"), ("TRAINING_STEPS", 512), ("EPISODES", 1))
    CHANGES = ({},)
    RAW = 4 * 256 * 144 * 256

    def check_answer(self, reader, answer):
        held = reader.value("runs['sb3buf'].rollout_buffer.observation_nbytes")
        weights = reader.value("sum(it.numel() for it in runs['SB3'].policy.parameters())")
        assert numbers(answer) == pytest.approx([0, weights, 100 * held / self.RAW], abs=0.05)
        assert "less" not in answer  # which is untrue without a codec

    def test_any_cell_can_be_stopped_or_run_again(self, reader):
        """First the comparison, in a kernel that has not trained: sb3buf must not be charged for the warm-up."""
        reader.choose(**dict(self.SMALL))
        reader.outputs(reader.cell("lab.plot_memory"))
        ours, stock = reader.value("[runs[name].trace.grown[-1] for name in ('sb3buf', 'SB3')]")
        assert not reader.value("'model' in globals()") and ours < stock - self.RAW / 2
        super().test_any_cell_can_be_stopped_or_run_again(reader)

    def after_a_stop(self, reader, cell):
        if "def finished" in cell.source:
            for later in reader.cells[reader.cells.index(cell) + 1 :]:
                with pytest.raises(CellExecutionError, match=r"RuntimeError.*: run the cell under"):
                    reader.run(later.source)
        else:  # "the next cells show the agent as far as it got"
            for words in ("lab.animate", "hub.evaluate", "hub.load_curves"):
                assert reader.run(reader.cell(words).source)

    def test_an_agent_keeps_its_names_when_a_new_training_fails(self, reader):
        self.read(reader)
        score = reader.text("hub.evaluate")
        assert score.startswith("defend_the_center, codec auto")
        assert score.startswith(reader.value("curve.figure().axes[0].get_title('left')") + "\n")
        reader.run("SCENARIO, CODEC = 'basic', 'egdes'")
        try:
            with pytest.raises(CellExecutionError, match="egdes"):
                reader.run(reader.cell("callback=curve").source)
            assert text_of(reader.run(reader.cell("hub.evaluate").source)) == score
        finally:
            reader.run(reader.cells[0].source)

    def test_thing_3_a_shipped_agent_plays_differently(self, reader):
        self.read(reader, SCENARIO="defend_the_center")
        (suggested,) = re.findall(r"`(lab\.animate.*)`", reader.notebook.cells[-1].source)
        own = reader.cell("lab.animate").source
        shipped = own.replace("policy=model", re.search(r"policy=.*?\)", suggested)[0])
        assert reader.run(shipped)[-1].data["image/png"] != picture(reader, "lab.animate")
        assert reader.value("hub.load_curves()['ppo']['train'][trained_on].steps[-1]") > 15_360

    def learned(self, reader):
        return reader.value("(curve.returns, weights(model).double().sum().item())")

    def test_thing_2_the_learning_rate_changes_the_weights_and_both_curves_stay(self, reader):
        self.read(reader)
        usual = self.learned(reader)
        reader.choose(**dict(self.SMALL, LEARNING_RATE=0.0002))
        reader.outputs(reader.cell("hub.load_curves"))
        assert self.learned(reader) != usual
        names = {f"defend_the_center, codec auto, learning rate {rate}, 512 steps" for rate in (0.0007, 0.0002)}
        assert names <= set(legend(reader))

    def test_thing_1_the_codec_changes_the_memory_and_not_the_learning(self, reader):
        held, learned = [], []
        for choices in ({}, {"CODEC": "rle"}, {"CODEC": "none"}):
            held.append(self.read(reader, **choices)[2])
            learned.append(self.learned(reader))
        assert held[0] < held[1] < 100 <= held[2] and learned[0] == learned[1] == learned[2]
        names = {f"defend_the_center, codec {codec}" for codec in ("auto", "rle", "none")}
        assert names == {name.split(", learning")[0] for name in legend(reader)[1:]}
        assert names < set(legend(reader, "lab.plot_memory(my_traces).axes[0]"))


class TestReplay(Notebook, number=5):
    SMALL = (("STEPS", 20), ("TRAINING_STEPS", 100), ("DOOM_STEPS", 10))
    CHANGES = ({"GAME": "Breakout"},)

    def check_answer(self, reader, answer):
        game = reader.value("GAME")
        sizes = reader.value("atari.sizes")
        whole, once, ours = (sizes[name] / 1e9 for name in ("stock SB3", "each frame once", "each frame once, auto"))
        by_hand = numbers(reader.text("plain, compressed ="))
        assert by_hand == pytest.approx([whole, ours], rel=0.005)
        shares = [100 * it / whole for it in (whole - once, once - ours, ours)]
        assert game in answer and numbers(answer) == pytest.approx([*shares, by_hand[1]], abs=0.06)
        assert shares[0] > 50 and shares[1] > 0  # "the 56 GB go to copies"

        # A figure reads the same wherever it appears.
        bars = reader.value("[text.get_text() for text in axes.texts]")
        assert f"{by_hand[1]:g} GB" in bars
        shown = " ".join([*bars, *(text_of(reader.outputs(cell)) for cell in reader.cells)])
        assert set(re.findall(r"\d ([KMGT]?i?B)\b", shown)) == {"GB"}

    def tiles(self, reader):
        """The counts of different and of changed tiles, which must be those in the pictures."""
        _, different, changed = map(int, rows(reader.text("def tiles"))[reader.value("GAME")])
        assert reader.value("lab.draw_tiles(frame).axes[1].get_title('left')") == f"{different} different tiles"
        assert reader.value("lab.draw_changes(previous, frame).axes[2].get_title('left')").startswith(f"{changed} of")
        return different, changed

    def test_the_stored_floats_show_what_is_said_under_them(self, reader):
        stock, once, ours = (np.array(numbers(" ".join(row))) for row in stored_rows(reader, "float_doom").values())
        assert stock / once == pytest.approx(8, rel=0.05) and ours[1] > 10 * ours[0]

    def test_the_fixed_cost_of_the_floats_is_one_frame(self, reader):
        reader.choose(**dict(self.SMALL))
        reader.outputs(reader.cell("float_doom"))
        held = reader.value("masks['each frame once, auto'] / 1_000_000 * DOOM_STEPS")
        assert 1 < held / (240 * 320 * 4) < 2

    def test_thing_1_breakout_has_few_distinct_tiles(self, reader):
        self.read(reader, GAME="Breakout")
        assert self.tiles(reader)[0] < int(stored_rows(reader, "def tiles")["MsPacman"][1])

    def test_a_result_keeps_its_game_s_name_when_the_choice_changes(self, reader):
        self.read(reader, GAME="Breakout")
        reader.run("GAME = 'Pong'")
        try:
            for cell in (reader.cell("def tiles"), reader.cell("axes.barh"), reader.cells[-1]):
                assert [it.get("text") or it.data for it in reader.run(cell.source)] == [
                    it.get("text") or it.data for it in reader.outputs(cell)
                ]
            assert not [name for name in legend(reader) if "Pong" in name]
        finally:
            reader.run(reader.cells[0].source)

    def test_thing_2_scrolling_changes_more_tiles_and_costs_more(self, reader):
        still = self.read(reader, GAME="Breakout")[-1], self.tiles(reader)[1]
        scrolling = self.read(reader, GAME="Riverraid")[-1], self.tiles(reader)[1]
        assert np.greater(scrolling, still).all()
        assert {"Breakout", "Riverraid"} <= set(rows(reader.text("def tiles")))
        assert {"Breakout", "Riverraid"} <= {name.split(",")[0] for name in legend(reader)}

    def test_thing_3_twice_the_steps_cost_less_each(self, reader):
        assert self.read(reader, GAME="Riverraid")[-1] > self.read(reader, GAME="Riverraid", STEPS=40)[-1]
        assert {f"Riverraid, extrapolated from {count} transitions" for count in (80, 160)} <= set(legend(reader))
