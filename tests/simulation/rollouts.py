"""The rollout buffers: SB3's own, and sb3-contrib's maskable and recurrent ones."""

import numpy as np
import torch as th
from oracle import ACTIONS
from sb3_contrib.common.maskable import buffers as maskable
from sb3_contrib.common.recurrent import buffers as recurrent
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from stable_baselines3.common import buffers as stock

import sb3buf
from simulation.sb3 import LikeSB3, seeded
from simulation.subject import Act, refuse

FLAVOURS = {"": stock, "Maskable": maskable, "Recurrent": recurrent}


class Rollout(LikeSB3):
    CALLS = LikeSB3.CALLS | {"reset": 3, "resize": 1, "returns": 1, "first_batch": 3, "epoch": 1}
    del CALLS["save"], CALLS["snapshot"]  # a rollout is only ever pickled
    INTRUDERS = "add", "reset", "first_batch", "copy"
    ALONE = *LikeSB3.ALONE, "edit", "resize", "epoch"

    def __init__(self, random, codec, folder):
        super().__init__(random, codec, folder)
        self.flavour = str(random.choice(["", "", *FLAVOURS]))
        states = [(self.rows, 1, self.envs, 2)] if self.flavour == "Recurrent" else []
        arguments, options = (self.rows, self.space, ACTIONS, *states), {"device": "cpu", "n_envs": self.envs}
        ours = getattr(sb3buf, f"Compressed{self.flavour}RolloutBuffer")
        theirs = getattr(FLAVOURS[self.flavour], f"{self.flavour}{'Dict' * (None not in self.cameras)}RolloutBuffer")
        self.ours, self.oracle = ours(*arguments, **options, compression_method=codec), theirs(*arguments, **options)
        self.remember_names()
        self.names.append("generator_ready")

    def check(self):
        super().check()
        self.ours.buffer_size = self.oracle.buffer_size = len(self.oracle.rewards)  # after a resize that failed

    def arguments(self, random):
        obs, _, done = self.step(random)
        value, log_prob = th.as_tensor(random.random((2, self.envs), np.float32))
        return [self.unkeyed(obs), random.integers(5, size=self.envs), random.random(self.envs), done, value, log_prob]

    def extras(self, random):
        if self.flavour == "Recurrent":
            states = th.as_tensor(random.random((4, 1, self.envs, 2), np.float32))
            return {"lstm_states": RNNStates(tuple(states[:2]), tuple(states[2:]))}
        return {"action_masks": random.integers(2, size=(self.envs, 5))} if self.flavour else {}

    def add(self, random):
        arguments, extras = self.arguments(random), self.extras(random)

        def add(buffer):
            buffer.add(*arguments, **extras)

        return Act(add, lambda oracle: refuse(oracle) if oracle.full else add(oracle))

    def refused(self, random):
        arguments, extras = self.arguments(random), self.extras(random)
        arguments[random.integers(6)] = np.zeros((self.envs + 1, 7))
        return Act(lambda buffer: buffer.add(*arguments, **extras), refuse)

    def resize(self, random):
        if self.flavour != "Recurrent":  # whose states have a size of their own
            self.ours.buffer_size = self.oracle.buffer_size = int(random.integers(1, 13))
        return self.reset(random)

    def returns(self, random):
        values, dones = th.as_tensor(random.random(self.envs, np.float32)), random.random(self.envs) < 0.3

        def compute(buffer):
            buffer.compute_returns_and_advantage(values, dones)

        return self.reset(random) if self.oracle.full and random.integers(2) else Act(compute)

    def first_batch(self, random):
        count = random.integers(1, 20)
        return Act(seeded(random, lambda buffer: next(buffer.get(count))))

    def epoch(self, random):
        count = max(self.rows * self.envs // 4, 1)  # the third minibatch is the first to be decoded ahead
        return Act(seeded(random, lambda buffer: list(buffer.get(count))))
