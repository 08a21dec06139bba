"""Notebooks 1 to 5, under the reader of `notebook_readers.py`."""

import numpy as np
import pytest
from nbclient.exceptions import CellExecutionError
from notebook_readers import Notebook, WithWidgets, picture, stored_numbers
from notebook_support import numbers, rows, text_of

pytestmark = pytest.mark.slow


class TestCapture(Notebook, WithWidgets, number=1):
    CHANGES = ({"SCENARIO": "deathmatch", "ACTION": 9},)

    def check_answer(self, reader, answer):
        classes = reader.value("len({int(value) for it in views for value in np.unique(it.mask)})")
        edges = reader.value("np.mean([np.diff(it.mask) != 0 for it in views])")
        assert numbers(answer) == [classes, pytest.approx(100 - 100 * edges, abs=0.05)]
        assert edges < 0.1  # "almost every pixel repeats its neighbour"

    def test_thing_1_a_crowded_map_repeats_less_and_takes_more(self, reader):
        _, repeats = self.read(reader, SCENARIO="deathmatch", ACTION=9)
        assert reader.value("env.buttons[ACTION - 1]") == "TURN_LEFT"
        assert repeats < stored_numbers(reader, "repeats =")[1]
        assert numbers(reader.text("memory_report"))[0] > stored_numbers(reader, "memory_report")[0]

    def test_thing_2_the_raw_labels_change_while_the_player_stands_still(self, reader):
        self.read(reader, ACTION=0)
        assert any("," in labels for labels, _ in rows(reader.text("def listed")).values())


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

    def test_thing_3_a_screen_has_far_more_runs(self, reader):
        self.read(reader, RECORDING="rgb")
        assert numbers(reader.text("def encode("))[1] > 10 * stored_numbers(reader, "def encode(")[1]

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
        assert numbers(reader.text("stored = "))[:2] == [stock, ours]
        theirs, each = (numbers(it)[0] for it in rows(reader.text("atari = "))[game][:2])
        assert game in answer and numbers(answer) == pytest.approx(
            [ours / 2**20, stock / 2**20, 4 * reader.value("STEPS"), each, theirs], abs=0.005
        )
        summary = {name: numbers(" ".join(cells)) for name, cells in rows(reader.text("def summary")).items()}
        assert summary["Atari"][:2] == [theirs, each]
        with_batches = theirs / (each + 2 * 256 * theirs / (4 * reader.value("STEPS")))
        assert summary["Atari"][2:] == pytest.approx([theirs / each, with_batches], rel=0.01, abs=0.05)
        assert summary["Doom"][2] == pytest.approx(stock / ours, rel=0.3)

    def test_thing_1_a_longer_run_costs_less_for_each_transition(self, reader):
        self.read(reader, GAMES=["Qbert"])
        short, long = (numbers(rows(reader.text(it))["Qbert"][1])[0] for it in ("STEPS // 20", "atari = "))
        assert long < short

    def test_thing_2_on_screens_edges_falls_behind(self, reader):
        self.read(reader, GAMES=["Qbert"], RECORDING="rgb")
        (cell,) = (cell for cell in reader.cells if cell.source == "codecs")
        on_masks, on_screens = (list(rows(text_of(it))) for it in (cell.outputs, reader.outputs(cell)))
        assert on_masks.index("edges") < on_masks.index("zstd3")
        assert on_screens.index("edges") > on_screens.index("zstd3")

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
        assert numbers(answer) == pytest.approx([0, weights, held / 2**20, self.RAW / 2**20], abs=0.005)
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
                if "plot_curves" not in later.source:
                    with pytest.raises(CellExecutionError, match=r"RuntimeError.*: run the cell under"):
                        reader.run(later.source)
        else:  # "the next two cells show the agent as far as it got"
            assert reader.run(reader.cell("lab.animate").source) and reader.run(reader.cell("hub.evaluate").source)

    def test_thing_2_another_scenario_keeps_its_name_when_the_choice_changes(self, reader):
        self.read(reader, SCENARIO="defend_the_center", TRAINING_STEPS=512)
        score = reader.text("hub.evaluate")
        reader.run("SCENARIO = 'basic'")
        try:
            assert "in defend_the_center" in score == text_of(reader.run(reader.cell("hub.evaluate").source))
        finally:
            reader.run(reader.cells[0].source)

    def test_thing_3_a_shipped_agent_plays_differently(self, reader):
        self.read(reader)
        own = picture(reader, "lab.animate")
        self.read(reader, [("policy=model", 'policy=hub.load_model("ppo", trained_on)')])
        assert picture(reader, "lab.animate") != own

    def test_thing_1_the_codec_changes_the_memory_and_not_the_learning(self, reader):
        held, learned = [], []
        for choices in ({}, {"CODEC": "rle"}, {"CODEC": "none"}):
            held.append(self.read(reader, **choices)[2])
            learned.append((picture(reader, "LiveCurve"), reader.value("weights(model).double().sum().item()")))
        assert held[0] < held[1] < self.RAW / 2**20 <= held[2] and len(set(learned)) == 1


class TestReplay(Notebook, number=5):
    SMALL = (("STEPS", 20), ("TRAINING_STEPS", 100), ("DOOM_STEPS", 10))
    CHANGES = ({"GAME": "Breakout"},)

    def check_answer(self, reader, answer):
        game = reader.value("GAME")
        each = {name: numbers(cells[0])[0] for name, cells in rows(reader.text("atari = ")).items()}
        whole, once, ours = each["stock SB3"], each["each frame once"], each["each frame once, auto"]
        assert numbers(reader.text("plain, compressed =")) == [whole, ours]  # the row that was built by hand
        shares = [100 * it / whole for it in (whole - once, once - ours, ours)]
        assert game in answer and numbers(answer) == pytest.approx([*shares, ours], abs=0.06)
        assert shares[0] > 50 and shares[1] > 0  # "the 56 GB go to copies"

    def changed_tiles(self, reader):
        changed = reader.value("(previous != frame).reshape(21, 4, 21, 4).any(axis=(1, 3)).sum()")
        assert reader.value("lab.draw_changes(previous, frame).axes[2].get_title('left')").startswith(f"{changed} of")
        return changed

    def test_thing_1_breakout_has_few_distinct_tiles(self, reader):
        self.read(reader, GAME="Breakout")
        frame, corners = np.array(reader.value("frame")), range(0, 84, 4)
        distinct = len({frame[y : y + 4, x : x + 4].tobytes() for y in corners for x in corners})
        assert reader.value("lab.draw_tiles(frame).axes[1].get_title('left')") == f"{distinct} different tiles"

    def test_a_result_keeps_its_game_s_name_when_the_choice_changes(self, reader):
        self.read(reader, GAME="Breakout")
        reader.run("GAME = 'Pong'")
        try:
            for cell in (reader.cell("lab.plot_sizes(atari"), reader.cells[-1]):
                assert [it.get("text") or it.data for it in reader.run(cell.source)] == [
                    it.get("text") or it.data for it in reader.outputs(cell)
                ]
            assert reader.value("lab.plot_sizes(atari).axes[0].get_title('left')") == "Breakout"
        finally:
            reader.run(reader.cells[0].source)

    def test_thing_2_scrolling_changes_more_tiles_and_costs_more(self, reader):
        still = self.read(reader, GAME="Breakout")[-1], self.changed_tiles(reader)
        scrolling = self.read(reader, GAME="Riverraid")[-1], self.changed_tiles(reader)
        assert np.greater(scrolling, still).all()

    def test_thing_3_twice_the_steps_cost_less_each(self, reader):
        assert self.read(reader, GAME="Riverraid")[-1] > self.read(reader, GAME="Riverraid", STEPS=40)[-1]
