"""The replay buffers: uniform, n-step, prioritized and HER."""

import numpy as np
import torch as th
from gymnasium import spaces
from models import end_episodes
from oracle import ACTIONS, box
from stable_baselines3.common import buffers as stock
from stable_baselines3.her import HerReplayBuffer

import sb3buf
from sb3buf.buffers.sb3.prioritized import PrioritizedSamples
from simulation.invariants import check_tree
from simulation.sb3 import LikeSB3, seeded
from simulation.subject import Act, refuse


class Replay(LikeSB3):
    CALLS = LikeSB3.CALLS | {"sample": 3, "get_samples": 1, "resize": 1, "compress": 1, "end_episodes": 1}
    INTRUDERS = "add", "add", "reset", "sample", "copy"
    ALONE = *LikeSB3.ALONE, "compress"
    COLUMNS = "observations", "next_observations"

    def __init__(self, random, codec, folder, keys=None):
        super().__init__(random, codec, folder, keys)
        options = {"device": "cpu", "n_envs": self.envs, "handle_timeout_termination": random.random() < 0.8}
        self.build(random, self.rows * self.envs, options)
        self.remember_names()

    def build(self, random, size, options):
        self.ours = sb3buf.CompressedReplayBuffer(size, self.space, ACTIONS, **options, compression_method=self.codec)
        kind = stock.ReplayBuffer if None in self.cameras else stock.DictReplayBuffer
        self.oracle = kind(size, self.space, ACTIONS, **options)

    def transition(self, random):
        obs, next_obs, done = self.step(random)
        infos = [{"TimeLimit.truncated": bool(it and random.integers(2))} for it in done]
        actions, rewards = random.integers(5, size=self.envs), random.random(self.envs, np.float32)
        return [self.unkeyed(obs), self.unkeyed(next_obs), actions, rewards, done, infos]

    def add(self, random):
        transition = self.transition(random)

        def add_to_stock(oracle):
            oracle.timeouts[oracle.pos] = 0  # where time limits are not handled, SB3 would keep an earlier step's cut
            oracle.add(*transition)

        return Act(lambda ours: ours.add(*transition), add_to_stock)

    def end_episodes(self, random):
        def end_stocks(oracle):
            if oracle.size():
                end_episodes(oracle)

        return Act(lambda ours: ours.end_episodes(), end_stocks)

    def refused(self, random):
        transition, at = self.transition(random), random.integers(1, 5 + self.oracle.handle_timeout_termination)
        if at == 5:
            transition[at][-1] = {"TimeLimit.truncated": "yes"}
        elif at == 1 or random.integers(2):
            transition[at] = np.zeros((self.envs + 1, 7))
        else:  # too large for an action, a reward or a flag
            transition[at] = np.full(self.envs, 1e300)
        return Act(np.errstate(all="raise")(lambda buffer: buffer.add(*transition)), refuse)

    def sample(self, random):
        count = random.integers(1, 20)
        sample = seeded(random, lambda buffer: buffer.sample(count))
        return Act(sample, lambda oracle: sample(oracle) if oracle.size() else refuse(oracle))

    def get_samples(self, random):
        rows = th.as_tensor(random.integers(self.rows, size=random.integers(2, 9)))
        rows = rows if type(self.oracle) is not stock.NStepReplayBuffer else rows.numpy()  # that one takes no tensor
        return Act(seeded(random, lambda buffer: buffer._get_samples(rows)))

    def resize(self, random):
        most = self.oracle.buffer_size if self.oracle.full else self.rows
        if not (self.oracle.full and self.ours.n_steps > 1):  # which is refused
            self.ours.buffer_size = self.oracle.buffer_size = int(random.integers(self.oracle.pos, most) + 1)
        return self.add(random)

    def compress(self, random):
        codec = str(random.choice(sb3buf.codecs.names()))
        if self.has_replaced_arrays or self.oracle.size() < self.rows:  # rows that are not held would be left out
            return self.reload(random)
        return Act(lambda ours: self.take(sb3buf.compress(ours, compression_method=codec)), lambda _: None)


class NStep(Replay):
    def __init__(self, random, codec, folder):
        super().__init__(random, codec, folder, [None])

    def build(self, random, size, options):
        options |= {"n_steps": int(random.integers(2, 5)), "gamma": 0.9}
        self.ours = sb3buf.CompressedReplayBuffer(size, self.space, ACTIONS, **options, compression_method=self.codec)
        self.oracle = stock.NStepReplayBuffer(size, self.space, ACTIONS, **options)


class WithPriorities:
    """Goes before a stock buffer. Priorities and exponents are small whole numbers, so sums are exact."""

    def __init__(self, *arguments, alpha, **options):
        super().__init__(*arguments, **options)
        self.alpha, self.largest, self.priorities = alpha, 1.0, np.zeros(0)
        self.untouched = frozenset()  # the indices whose transitions are as they were when a stamp was last taken

    def add(self, *transition, priority=None):
        new = slice(self.pos * self.n_envs, (self.pos + 1) * self.n_envs)
        super().add(*transition)
        self.priorities = np.resize(self.priorities, self.size() * self.n_envs)
        self.priorities[new] = self.largest if priority is None else priority
        self.untouched -= set(range(new.start, new.stop))
        self.largest = max(self.largest, *self.priorities[new])

    def reset(self):
        super().reset()
        self.largest, self.priorities, self.untouched = 1.0, np.zeros(0), frozenset()

    def update_priorities(self, indices, priorities):
        self.priorities[indices] = priorities
        self.largest = max([self.largest, *priorities])

    def sample(self, count):
        masses = self.priorities**self.alpha
        if not masses.any():
            raise ValueError("there is nothing to draw")
        indices = masses.cumsum().searchsorted(np.random.random(count) * masses.sum(), "right")
        at, weights = np.divmod(indices, self.n_envs), (masses[masses > 0].min() / masses[indices]) ** 0.4

        def take(array):
            return {key: take(it) for key, it in array.items()} if isinstance(array, dict) else th.as_tensor(array[at])

        dones, rewards = take(self.dones * (1 - self.timeouts))[:, None], take(self.rewards)[:, None]
        batch = take(self.observations), take(self.actions), take(self.next_observations), dones, rewards, None
        return PrioritizedSamples(*batch, indices, th.as_tensor(weights.astype(np.float32))[:, None])


class Prioritized(Replay):
    CALLS = LikeSB3.CALLS | {
        "sample": 3,
        "compress": 1,
        "update_priorities": 5,
        "set_alpha": 1,
        "add_ranked": 3,
        "take_stamp": 3,
        "update_late": 4,
    }
    INTRUDERS = *Replay.INTRUDERS, "update_priorities", "update_late", "add_ranked"
    stamp = -1  # before everything

    def build(self, random, size, options):
        arguments, options = (size, self.space, ACTIONS), options | {"alpha": 1.0}
        self.ours = sb3buf.CompressedPrioritizedReplayBuffer(*arguments, **options, compression_method=self.codec)
        kind = stock.ReplayBuffer if None in self.cameras else stock.DictReplayBuffer
        self.oracle = type("Plain", (WithPriorities, kind), {})(*arguments, **options)

    def view(self, buffer):
        largest = buffer.largest if isinstance(buffer, WithPriorities) else buffer._follow_tree().largest
        return super().view(buffer), buffer.alpha, largest

    def check(self):
        super().check()
        check_tree(self.ours._tree)

    def update_priorities(self, random):
        indices = random.integers(max(len(self.oracle.priorities), 1), size=random.integers(1, 9))
        indices = np.resize(indices, 20)  # longer than any batch, so that they cannot be taken for one
        priorities = random.integers(self.oracle.largest + 3, size=len(indices)).astype(float)
        return Act(lambda buffer: buffer.update_priorities(indices, priorities))

    def take(self, buffer):
        self.ours, self.oracle.untouched = buffer, frozenset()  # a stamp says nothing about a copy

    def add_ranked(self, random):
        transition = self.transition(random)
        priority = random.integers(self.oracle.largest + 3, size=self.envs if random.integers(2) else None)
        return Act(lambda buffer: buffer.add(*transition, priority=priority))

    def take_stamp(self, random):
        """It changes nothing that is viewed, so it is taken here, where no fault can part ours from the oracle."""
        if (self.oracle.priorities**self.oracle.alpha).any():
            self.stamp = self.ours.sample(1, return_stamp=True)[1]
            self.oracle.untouched = frozenset(range(len(self.oracle.priorities)))
        return self.add(random)

    def update_late(self, random):
        indices = random.integers(self.rows * self.envs, size=random.integers(1, 9))
        priorities = random.integers(self.oracle.largest + 3, size=len(indices)).astype(float)

        def update_untouched(oracle):
            kept = np.isin(indices, list(oracle.untouched))
            oracle.update_priorities(indices[kept], priorities[kept])

        return Act(lambda ours: ours.update_priorities(indices, priorities, stamp=self.stamp), update_untouched)

    def set_alpha(self, random):
        alpha = float(random.integers(3))
        return Act(lambda buffer: setattr(buffer, "alpha", alpha))


class Distance:
    """All that HER asks of its env."""

    def env_method(self, name, achieved, desired, infos, indices):
        return [-np.abs(achieved - desired).sum(axis=1)]


class Her(Replay):
    CALLS = LikeSB3.CALLS | {"sample": 3, "truncate": 2, "end_episodes": 1}
    INTRUDERS = *Replay.INTRUDERS, "truncate"
    GOALS = "achieved_goal", "desired_goal"

    def __init__(self, random, codec, folder):
        super().__init__(random, codec, folder, ["observation"])
        self.ending = max(self.ending, 0.1)

    def build(self, random, size, options):
        space = spaces.Dict({**self.space.spaces, **dict.fromkeys(self.GOALS, box((2,), np.float32))})
        options |= {"goal_selection_strategy": str(random.choice(["future", "final", "episode"]))}
        arguments, options["copy_info_dict"] = (size, space, ACTIONS, Distance()), bool(random.integers(2))
        self.ours = sb3buf.CompressedHerReplayBuffer(*arguments, **options, compression_method=self.codec)
        self.oracle = HerReplayBuffer(*arguments, **options)

    def take(self, buffer):
        buffer.set_env(Distance())
        self.ours = buffer

    def view(self, buffer):
        return super().view(buffer) | {"infos": repr(buffer.infos.tolist())}

    def transition(self, random):
        transition = super().transition(random)
        for obs in transition[:2]:
            obs |= {goal: random.random((self.envs, 2), np.float32) for goal in self.GOALS}
        return transition

    def reset(self, random):
        def reset_stock(oracle):
            oracle.reset()
            oracle.ep_length[:] = 0  # SB3 keeps the episodes
            oracle._current_ep_start[:] = 0

        return Act(lambda ours: ours.reset(), reset_stock)

    def truncate(self, random):
        return Act(lambda buffer: buffer.truncate_last_trajectory())
