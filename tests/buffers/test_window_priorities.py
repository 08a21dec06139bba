"""Windows by priority, and ``gather``, against lists of what was added."""

import pickle

import numpy as np
import pytest
from oracle import assert_same

import sb3buf
from sb3buf.io import container

ENVS, ROWS = 3, 12


class Played:
    """A buffer, and for each env a list of [index, done, priority] for every step that it was given."""

    def __init__(self, seed, alpha):
        self.random = np.random.default_rng(seed)
        self.buffer = sb3buf.TrajectoryBuffer({"index": 0, "done": False}, ENVS, ROWS, seed=seed, alpha=alpha)
        self.steps = [[] for _ in range(ENVS)]
        self.largest = 1.0

    def add(self, count):
        for _ in range(count):
            indices = [len(steps) * ENVS + env for env, steps in enumerate(self.steps)]
            done, mask = self.random.random(ENVS) < 0.15, self.random.random(ENVS) < 0.8
            self.buffer.add_batch({"index": indices, "done": done}, mask=mask)
            for env in np.flatnonzero(mask):
                self.steps[env].append([indices[env], done[env], self.largest])

    def update(self):
        chosen = [it for steps in self.steps for it in steps[-ROWS - 3 :] if self.random.random() < 0.3]
        priorities = self.random.exponential(self.largest / 2, len(chosen)) * (self.random.random(len(chosen)) < 0.9)
        written = self.buffer.update_priorities([it[0] for it in chosen], priorities)
        held = [it for steps in self.steps for it in steps[-ROWS:]]
        assert written.tolist() == [it in held for it in chosen]
        for step, priority in zip(chosen, priorities, strict=True):
            if step in held:
                step[2] = priority
                self.largest = max(self.largest, priority)

    def masses(self, length, cross):
        """By the index of each window's first step."""
        masses = {}
        for steps in self.steps:
            held = steps[-ROWS:]
            for at in range(len(held) - length + 1):
                if cross or not any(it[1] for it in held[at : at + length - 1]):
                    masses[held[at][0]] = held[at][2] ** self.buffer.alpha
        return masses

    def check(self, length, cross):
        masses = self.masses(length, cross)
        assert sorted(self.buffer.indices(length, cross_episodes=cross)) == sorted(masses)
        if not any(masses.values()):
            with pytest.raises(ValueError, match="every priority is 0" if masses else f"has {length} steps"):
                self.buffer.sample(1, length, cross_episodes=cross)
            return
        batch, info = self.buffer.sample(4000, length, cross_episodes=cross, return_info=True, beta=0.7)
        assert np.array_equal(batch["index"], info["indices"]) and (np.diff(batch["index"]) == ENVS).all()
        firsts = batch["index"][:, 0]
        least = min(it for it in masses.values() if it)
        np.testing.assert_allclose(info["weights"], [(least / masses[it]) ** 0.7 for it in firsts], rtol=1e-6)
        for index, mass in masses.items():
            expected = 4000 * mass / sum(masses.values())
            assert abs(np.count_nonzero(firsts == index) - expected) <= 5 * expected**0.5 + 2


@pytest.mark.parametrize("seed", range(12))
def test_any_run_of_calls_draws_each_window_by_its_share(seed):
    played = Played(seed, alpha=[0, 0.6, 1][seed % 3])
    # Some runs have more kinds of window than trees are kept for.
    kinds = [(3, False), (4, True), (1, False), (2, False), (5, False), (ROWS, True)][: 1 + seed % 6]
    for _ in range(40):
        action = played.random.choice(["add", "add", "lap", "update", "update", "check", "check", "reload", "end"])
        if action in ("add", "lap"):
            played.add(played.random.integers(1, 4) + 2 * ROWS * (action == "lap"))
        elif action == "update":
            played.update()
        elif action == "reload":
            played.buffer = pickle.loads(pickle.dumps(played.buffer))
        elif action == "end":
            played.buffer.end_episodes()
            for steps in filter(None, played.steps):
                steps[-1][1] = True
        else:
            played.check(*kinds[played.random.integers(len(kinds))])


def counting(steps=20, **options):
    time = np.arange(steps)
    return sb3buf.TrajectoryBuffer.from_arrays(
        {"time": time, "done": time % 10 == 9}, env_axis=False, seed=0, **options
    )


def test_steps_that_begin_no_window_take_no_share_however_large_their_priority():
    buffer = counting(alpha=1)
    buffer.update_priorities(buffer.indices(8), [1e-30, 0, 0, 0, 0, 3e-30])
    batch, info = buffer.sample(4000, 8, return_info=True, beta=1)
    assert set(batch["time"][:, 0]) == {0, 12} and np.mean(batch["time"][:, 0] == 12) == pytest.approx(0.75, abs=0.03)
    assert info["weights"].dtype == np.float32 and set(info["weights"]) == {1, np.float32(1 / 3)}


def test_a_step_with_offsets_is_drawn_by_its_own_priority():
    buffer = counting(alpha=0.6)
    buffer.update_priorities(buffer.indices(), np.arange(20) == 9)
    batch, info = buffer.sample(5, offsets={"time": [-1, 0, 1]}, return_info=True)
    assert batch["time"].tolist() == [[8, 9, 9]] * 5 and info["weights"].tolist() == [1] * 5


@pytest.mark.parametrize("shape", [(2,), (2, 1), (2, 3), (2, 3, 1)])
def test_a_priority_for_each_window_goes_to_its_first_step(shape):
    import torch

    buffer = counting(alpha=0.6)
    _, info = buffer.gather([2, 11], 3, return_info=True)
    buffer.update_priorities(info["indices"], torch.full(shape, 5.0, requires_grad=True))
    expected = [2, 3, 4, 11, 12, 13] if 3 in shape else [2, 11]
    assert np.flatnonzero(buffer.priorities == 5).tolist() == expected


@pytest.mark.parametrize(
    ("indices", "priorities", "error", "message"),
    [
        ([0, 1], [2, np.nan], ValueError, "index 1 is nan"),
        ([0, 1], [2, -1], ValueError, "not negative"),
        ([0, 1], [2, 1e300], ValueError, "too large"),
        ([0, 1], [2], ValueError, "one for each"),
        ([0, 1], [2, 1j], ValueError, "real numbers"),
        ([0.0, 1.0], [2, 2], ValueError, "integers"),
        ([0, 20], [2, 2], IndexError, "index 20"),
        ([0, -1], [2, 2], IndexError, "index -1"),
    ],
)
def test_a_refused_update_changes_nothing(indices, priorities, error, message):
    buffer = counting(alpha=1)
    with pytest.raises(error, match=message):
        buffer.update_priorities(indices, priorities)
    buffer.add({"time": 20, "done": False})
    assert (buffer.priorities == 1).all()


def test_alpha_can_be_given_changed_and_taken_away():
    buffer = counting()
    plain = buffer.nbytes
    with pytest.raises(ValueError, match="give it an alpha"):
        buffer.update_priorities([0], [1])
    with pytest.raises(ValueError, match="alpha must be"):
        buffer.alpha = -1
    buffer.alpha = 1
    buffer.update_priorities([3], [16])
    for buffer.alpha, weight in [(1, 1 / 16), (0.5, 1 / 4), (0, 1)]:
        assert buffer.sample(200, return_info=True, beta=1)[1]["weights"].min() == weight
    assert buffer.nbytes > plain + 20 * 24
    buffer.alpha = None
    assert "weights" not in buffer.sample(1, return_info=True)[1] and buffer.nbytes == plain


@pytest.mark.parametrize("max_length", [None, 15])
def test_a_join_keeps_each_step_s_priority(max_length):
    played = Played(0, alpha=0.5)
    played.add(40)
    played.buffer.update_priorities(indices := played.buffer.indices(), indices)
    lone = sb3buf.TrajectoryBuffer.from_arrays({"index": [[7]], "done": [[True]]}, alpha=1)
    lone.update_priorities([0], [7])
    joined = sb3buf.TrajectoryBuffer.join([played.buffer, lone], max_length=max_length)
    assert joined.alpha == 0.5 and np.array_equal(joined.priorities, joined.fields["index"])


@pytest.mark.parametrize("alpha", [None, 0.6])
@pytest.mark.parametrize(
    "arguments", [{}, {"num_steps": 3}, {"num_steps": 9, "cross_episodes": True}, {"offsets": {"index": [-2, 0, 5]}}]
)
def test_gather_gives_what_sample_gave(alpha, arguments):
    played = Played(1, alpha)
    played.add(30)
    batch, info = played.buffer.sample(50, **arguments, return_info=True)
    info.pop("weights", None)
    firsts = info["indices"].reshape(50, -1)[:, 0]
    again = played.buffer.gather(firsts, arguments.get("num_steps"), offsets=arguments.get("offsets"), return_info=True)
    assert_same(again, (batch, info))


@pytest.mark.parametrize(("index", "num_steps"), [(4, None), (4, 2), (18, 3), (20, None), (-1, None), (5, 10**30)])
def test_gather_refuses_a_window_that_is_not_held(index, num_steps):
    buffer = counting(max_length=15)
    assert buffer.gather([5, 17], 3)["time"].tolist() == [[5, 6, 7], [17, 18, 19]]
    with pytest.raises(IndexError, match="index"):
        buffer.gather([5, index], num_steps)


@pytest.mark.parametrize(
    "damage", [{"alpha": -1.0}, {"largest_priority": 0.5}, {"priorities": -np.ones(20)}, {"priorities": np.ones(19)}]
)
def test_a_file_with_impossible_priorities_is_refused(tmp_path, damage):
    container.write(counting(alpha=1).to_state() | damage, tmp_path / "file")
    with pytest.raises(sb3buf.FormatError):
        sb3buf.load(tmp_path / "file")
