"""CompressedArray against NumPy."""

import operator

import numpy as np

import sb3buf
from simulation.subject import Act, Subject, refuse


def assign(key, value):
    return Act(lambda array: operator.setitem(array, key, value))


class Array(Subject):
    CALLS = Subject.CALLS | {
        "add": 6,
        "write_rows": 2,
        "write_items": 3,
        "write_parts": 2,
        "write_flat": 1,
        "fill": 1,
        "in_place": 1,
        "read": 2,
        "write_through": 1,
    }
    INTRUDERS = "add", "write_rows", "write_items", "read"

    def __init__(self, random, codec, folder):
        super().__init__(random, codec, folder, [None])
        self.camera, self.next_row = self.cameras[None], 0
        self.oracle = np.zeros((self.rows, self.envs, *self.camera.space.shape), self.camera.dtype)
        self.ours = sb3buf.CompressedArray(self.oracle.shape, self.oracle.dtype, compression_method=codec)

    def view(self, array):
        return np.array(array)

    def arrays(self):
        return [self.ours]

    def budget(self):
        return self.ours.store.budget

    def locks(self):
        return [self.ours.store.lock]

    def add(self, random):
        row, self.next_row = self.next_row, (self.next_row + 1) % self.rows
        return assign(row, self.step(random)[0][None])

    def write_rows(self, random):
        first, last = np.sort(random.integers(self.rows, size=2))
        return assign(slice(first, last + 1), np.stack([self.step(random)[0][None] for _ in range(first, last + 1)]))

    def write_items(self, random):
        count = random.integers(1, 9)
        key = random.integers(self.rows, size=count), random.integers(self.envs, size=count)
        return assign(key, self.camera.any_items(random, count))

    def write_parts(self, random):
        return assign((random.integers(self.rows, size=3), ..., slice(1, 5)), random.integers(2))

    def write_flat(self, random):
        count, item = random.integers(1, 9), self.oracle.shape[2:]
        key, items = random.integers(self.rows * self.envs, size=count), self.camera.any_items(random, count)
        return Act(lambda array: operator.setitem(array.reshape(-1, *item), key, items))

    def write_through(self, random):
        first, env, item = random.integers(self.rows), random.integers(self.envs), self.camera.any_items(random, 1)

        def write(array):
            try:
                array[first:][:, env] = item
            except ValueError as error:  # another thread has written between the two calls
                assert "index it again" in str(error)
                array[first:][:, env] = item

        return Act(write)

    def fill(self, random):
        value = random.integers(2)
        return Act(lambda array: array.fill(value))

    def in_place(self, random):
        other = self.camera.any_items(random, 1)
        return Act(lambda array: np.copyto(array, other, where=other > other.flat[0]))

    def read(self, random):
        rows = random.integers(self.rows, size=random.integers(1, 20))
        key = (rows, ..., slice(0, 3)) if random.integers(2) else (rows, random.integers(self.envs, size=len(rows)))
        return Act(lambda array: array[key])

    def refused(self, random):
        values = np.zeros(self.oracle.shape, np.complex64)
        values.flat[-1] = 1j
        return Act(lambda array: operator.setitem(array, ..., values), refuse)
