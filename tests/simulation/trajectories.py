"""TrajectoryBuffer against plain arrays and loops."""

import copy

import numpy as np

import sb3buf
from sb3buf.storage.groups import GroupingStore
from simulation.invariants import check_tree
from simulation.subject import Act, Subject, dense, each, leaves, refuse

WINDOW = 2


class PlainTrajectories:
    def __init__(self, step, rows, envs, alpha):
        self.fields = each(lambda it: np.zeros((rows, *it.shape), it.dtype), step)
        self.rows, self.ends, self.added = rows, np.zeros((rows, envs), bool), np.zeros(envs, np.int64)
        self.cuts = np.zeros((rows, envs), bool)
        self.alpha, self.largest, self.priorities = alpha, 1.0, np.zeros((rows, envs))

    def __len__(self):
        return min(self.added.min(), self.rows)

    def numbers(self, env):
        """Of the steps that an env holds, counting from the first that it was given."""
        return range(max(self.added[env] - self.rows, 0), self.added[env])

    def read(self, numbers, env):
        return each(lambda array: array[np.asarray(numbers) % self.rows, env], self.fields)

    def add_batch(self, step, mask=None):
        for env in range(len(self.added)) if mask is None else np.flatnonzero(mask):
            row = self.added[env] % self.rows
            newest = (row - 1) % self.rows, env
            is_cut = False
            if "next_obs" in step and self.added[env] and not self.ends[newest]:
                is_cut = not np.array_equal(self.fields["next_obs"][newest], step["obs"][env], equal_nan=True)
            if is_cut:
                self.ends[newest] = self.cuts[newest] = True
            self.cuts[row, env] = is_cut
            for array, items in zip(leaves(self.fields), leaves(step), strict=True):
                array[row, env] = items[env]
            self.ends[row, env] = step["done"][env]
            self.priorities[row, env] = self.largest
            self.added[env] += 1

    def end_episodes(self, mask, cut):
        for env in np.flatnonzero(mask & (self.added > 0)):
            newest = (self.added[env] - 1) % self.rows, env
            self.cuts[newest] |= cut and not self.ends[newest]
            self.ends[newest] = True

    def update(self, indices, values):
        numbers, envs = np.divmod(indices, len(self.added))
        if (numbers >= self.added[envs]).any():
            raise IndexError("no such step")
        held = numbers >= self.added[envs] - self.rows
        for at in np.flatnonzero(held):
            for key, items in values.items():
                self.fields[key][numbers[at] % self.rows, envs[at]] = items[at]
        return held

    def update_priorities(self, indices, priorities):
        if self.alpha is None:
            refuse(self)
        held = self.update(indices, {})
        self.priorities.put(indices[held] % self.priorities.size, priorities[held])
        self.largest = max([self.largest, *priorities[held]])
        return held

    def masses(self, windows):
        """By slot. Priorities and exponents are small whole numbers, so every sum is exact."""
        masses = np.zeros_like(self.priorities)
        for numbers, env in windows:
            masses[numbers[0] % self.rows, env] = self.priorities[numbers[0] % self.rows, env] ** self.alpha
        return masses.ravel()

    def runs(self):
        """The env and the steps of each episode, in the order in which they began."""
        runs = []
        for env in range(len(self.added)):
            for number in (held := self.numbers(env)):
                if number == held.start or self.ends[(number - 1) % self.rows, env]:
                    runs.append((number - held.start, env, []))
                runs[-1][2].append(number)
        return [run[1:] for run in sorted(runs)]

    def count_episodes(self):
        return len(self.runs())

    def episode(self, number):
        env, numbers = self.runs()[number]
        return self.read(numbers, env)

    def around(self, index, offsets):
        number, env = divmod(index, len(self.added))
        run = next(numbers for its_env, numbers in self.runs() if its_env == env and number in numbers)
        batch = {}
        for name, steps in offsets.items():
            batch[name] = self.read(np.clip(number + steps, run[0], run[-1]), env)[name]
            batch[f"{name}_is_pad"] = ~np.isin(number + steps, run)
        return batch

    def windows(self, length=WINDOW):
        found = [(numbers[at : at + length], env) for env, numbers in self.runs() for at in range(len(numbers))]
        found = [it for it in found if len(it[0]) == length]
        return sorted(found, key=lambda it: (it[0][0] - self.numbers(it[1]).start, it[1]))


class Trajectories(Subject):
    CALLS = Subject.CALLS | {
        "add": 6,
        "add_masked": 3,
        "end_episodes": 1,
        "update": 3,
        "sample": 1,
        "episode": 1,
        "window": 4,
        "report": 1,
        "offsets": 1,
    }
    SIDE_CALLS = "update_priorities", "update_priorities", "sample", "sample", "gather"
    INTRUDERS = "add", "add", "add_masked", "end_episodes", "update", "copy"

    def __init__(self, random, codec, folder):
        super().__init__(random, codec, folder, ["obs", "depth"][: random.integers(1, 3)])
        self.with_next, self.with_terminal = random.integers(2, size=2)
        step = self.next_step(random)
        alpha = [None, 0.0, 1.0, 2.0][random.spawn(1)[0].integers(4)]
        self.oracle = PlainTrajectories(step, self.rows, self.envs, alpha)
        example = each(lambda it: it[0], step)
        self.take(sb3buf.TrajectoryBuffer(example, self.envs, self.rows, seed=0, alpha=alpha, compression_method=codec))

    def take(self, buffer):
        self.ours, self.dataset = buffer, buffer.as_dataset(WINDOW)

    def view(self, buffer):
        ring = getattr(buffer, "ring", buffer)
        marks = ring.ends.copy(), ring.cuts.copy()
        ranks = None
        if buffer.alpha is not None:
            ranked = self.caught_up(buffer) if isinstance(buffer, sb3buf.TrajectoryBuffer) else None
            priorities = ranked._priorities if ranked else buffer.priorities.flatten()
            ranks = buffer.alpha, priorities, (ranked or buffer).largest
        return dense(buffer.fields), marks, ring.added.copy(), len(buffer), buffer.count_episodes(), ranks

    def arrays(self):
        return leaves(self.ours.fields)

    def check(self):
        super().check()
        fields = self.ours._fields
        # A member of groups that have gone may live on in a traceback, so only whole stores are compared.
        enrolled = set(fields.budget.stores)
        assert {it for it in enrolled if isinstance(it, GroupingStore)} == set(fields._members), "another store counts"
        assert all(enrolled.issuperset(it.parts) for it in fields._members), "a group's store does not count"
        assert fields.budget.plain_bytes == sum(it.plain_bytes for it in fields.by_key.values()), (
            "arrays are miscounted"
        )
        assert len(self.dataset) == len(self.oracle.windows()), "the dataset lists other windows"
        if self.oracle.alpha is not None:
            for (length, _), tree in self.caught_up(self.ours)._trees.items():
                check_tree(tree.masses)
                expected = self.oracle.masses(self.oracle.windows(length))
                assert np.array_equal(tree.masses.priorities, expected), "a window has the wrong mass"

    def caught_up(self, buffer):
        """A copy of our priorities, so that the real ones still have to catch up in the calls that faults strike."""
        twin = copy.deepcopy(buffer._priorities, {id(buffer.ring): buffer.ring})
        twin._catch_up()
        return twin

    def has_wrapped(self):
        return len(self.oracle) == self.rows > 2 * WINDOW and bool(self.oracle.ends.any())

    def next_step(self, random):
        obs, next_obs, done = self.step(random)
        step = {**obs, "reward": random.random(self.envs), "done": done}
        if self.with_next:
            step["next_obs"] = next_obs["obs"]
        if self.with_terminal:
            step["terminal_observation"] = next_obs["obs"].copy()
            step["terminal_observation"][~done] = 0
            step |= {"info": {"lives": random.random(self.envs)}, "info/lives": random.random(self.envs)}  # print alike
        return dict(sorted(step.items()))

    def add(self, random):
        step = self.next_step(random)
        return Act(lambda buffer: buffer.add_batch(step))

    def add_masked(self, random):
        step, mask = self.next_step(random), random.random(self.envs) < 0.6
        return Act(lambda buffer: buffer.add_batch(step, mask=mask))

    def end_episodes(self, random):
        mask = random.random(self.envs) < 0.6
        cut = bool(mask[0])
        return Act(lambda buffer: buffer.end_episodes(mask, cut=cut))

    def recent_steps(self, random):
        """Some of them may have just been overwritten."""
        envs = random.integers(self.envs, size=random.integers(1, 9))
        return np.maximum(self.oracle.added[envs] - 1 - random.integers(self.rows + 1, size=len(envs)), 0), envs

    def update_priorities(self, random):
        numbers, envs = self.recent_steps(random)
        priorities = random.integers(1, self.oracle.largest + 3, size=len(envs)).astype(float)
        return Act(lambda buffer: buffer.update_priorities(numbers * self.envs + envs, priorities))

    def gather(self, random):
        (number, *_), (env, *_) = self.recent_steps(random)
        steps = range(number, number + WINDOW)

        def look_up(oracle):
            return oracle.read(steps, env) if set(steps) <= set(oracle.numbers(env)) else refuse(oracle)

        return Act(lambda ours: ours.gather(number * self.envs + env, WINDOW), look_up)

    def update(self, random):
        numbers, envs = self.recent_steps(random)
        values = {key: camera.any_items(random, len(envs)) for key, camera in self.cameras.items()}
        values |= {"next_obs": values["obs"][::-1]} if self.with_next else {}
        values = {key: it for key, it in values.items() if random.random() < 0.7} | {"reward": random.random(len(envs))}
        return Act(lambda buffer: buffer.update(numbers * self.envs + envs, values))

    def sample(self, random):
        drawn = []

        def sample(ours):
            batch, info = ours.sample(1, WINDOW, return_info=True)
            drawn.append(((info["indices"][0] // self.envs).tolist(), info["indices"][0, 0] % self.envs))
            return each(lambda it: it[0], batch)

        def look_up(oracle):
            windows = oracle.windows()
            return oracle.read(*windows[windows.index(drawn[0]) if drawn else 0])

        return Act(sample, look_up)

    def offsets(self, random):
        drawn, offsets = [], {name: random.integers(-4, 5, size=3) for name in ("obs", "reward")}

        def sample(ours):
            batch, info = ours.sample(1, offsets=offsets, return_info=True)
            drawn.append(info["indices"][0])
            return each(lambda it: it[0], batch)

        def look_up(oracle):
            if not drawn:
                return refuse(oracle) if not oracle.added.any() else None
            number, env = divmod(drawn[-1], self.envs)
            return oracle.around(drawn[-1], offsets) if number in oracle.numbers(env) else None

        return Act(sample, look_up)

    def episode(self, random):
        number = int(random.integers(-2, 2))
        return Act(lambda buffer: buffer.episode(number))

    def window(self, random):
        told = len(self.dataset)
        number = int(random.integers(-3, len(self.oracle.windows()) + 1))
        if number == told:  # one that was never valid
            number = self.rows * self.envs

        def expected(oracle):
            windows = oracle.windows()
            if windows and 0 <= number < told:  # it goes round if another thread has just overwritten windows
                return oracle.read(*windows[number % len(windows)])
            return oracle.read(*windows[number])

        return Act(lambda _: self.dataset[number], expected)

    def report(self, random):
        def bytes_held(oracle):
            """A plain array counts in full, or as far as it is filled if it has taken a store's place."""
            steps, total = np.minimum(oracle.added, self.rows).sum(), 0
            for key, nest in oracle.fields.items():
                held = np.count_nonzero(oracle.ends) if key == "terminal_observation" else steps
                compressed = isinstance(self.ours.fields[key], sb3buf.CompressedArray)
                was_compressed = key != "info" and self.ours._fields.by_key[key].spec.codec
                rows = oracle.added.max() if was_compressed else self.rows
                total += sum(held * it[0, 0].nbytes if compressed else it[:rows].nbytes for it in leaves(nest))
            return total

        return Act(lambda ours: ours.memory_report().uncompressed, bytes_held)

    def refused(self, random):
        step = self.next_step(random) | {"reward": np.zeros(self.envs + 1)}
        return Act(lambda buffer: buffer.add_batch(step), refuse)
