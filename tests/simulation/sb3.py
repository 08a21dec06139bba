"""What the replay and rollout buffers under simulation share. Stock SB3 is their oracle."""

import copy
import operator

import numpy as np
from gymnasium import spaces

import sb3buf
from simulation.subject import Act, Subject, dense, leaves


def seeded(random, call):
    """SB3 draws from NumPy's global generator."""
    seed = random.integers(1 << 30)

    def act(buffer):
        np.random.seed(seed)
        return call(buffer)

    return act


class LikeSB3(Subject):
    CALLS = Subject.CALLS | {"add": 8, "reset": 1, "edit": 2, "replace": 1, "report": 1, "decode_on": 1}
    ALONE = "reload", "replace"
    COLUMNS = ("observations",)

    def __init__(self, random, codec, folder, keys=None):
        super().__init__(random, codec, folder, keys or [[None], [None], ["a", "b"]][random.integers(3)])
        self.space = self.unkeyed({key: camera.space for key, camera in self.cameras.items()}, spaces.Dict)

    def unkeyed(self, values, nest=dict):
        return values[None] if None in values else nest(values)

    def remember_names(self):
        """Of all the arrays and counters that the oracle has."""
        self.names = [name for name, it in vars(self.oracle).items() if isinstance(it, np.ndarray)]
        self.names = list(dict.fromkeys([*self.COLUMNS, *self.names, "pos", "full"]))

    def view(self, buffer):
        return {name: dense(getattr(buffer, name)) for name in self.names}

    def arrays(self):
        return leaves({name: getattr(self.ours, name) for name in self.COLUMNS})

    def has_wrapped(self):
        return self.oracle.full and self.oracle.pos > 0

    def budget(self):
        self.ours.memory_report()  # which notices replaced arrays
        return super().budget()

    def place(self, random):
        """A camera, and a function that gives the mapping and the key under which a buffer keeps one of its arrays."""
        name, key = random.choice(self.COLUMNS), list(self.cameras)[random.integers(len(self.cameras))]
        return self.cameras[key], lambda it: (vars(it), name) if key is None else (getattr(it, name), key)

    def reset(self, random):
        return Act(lambda buffer: buffer.reset())

    def edit(self, random):
        (camera, place), count = self.place(random), random.integers(1, 9)
        lead = operator.getitem(*place(self.oracle)).shape[: -len(camera.space.shape)]
        key, items = tuple(random.integers(lead, size=(count, len(lead))).T), camera.any_items(random, count)
        return Act(lambda buffer: operator.setitem(operator.getitem(*place(buffer)), key, items))

    def replace(self, random):
        """The user's own step, which cannot fail. It is the buffer's next call that has to notice it."""
        (camera, place), how = self.place(random), random.choice(["plain", "copy", "compressed", "wider"])
        (ours, key), (theirs, _) = place(self.ours), place(self.oracle)
        if how == "copy":
            ours[key] = copy.deepcopy(ours[key])
        else:
            dtype = np.float32 if how == "wider" and camera.dtype == "uint8" else theirs[key].dtype
            ours[key], theirs[key] = (theirs[key][::-1].astype(dtype) for _ in range(2))
            if how != "plain" and ours[key].ndim == 2 + len(camera.space.shape):
                method = "auto" if self.codec == "plain" else self.codec
                ours[key] = sb3buf.CompressedArray.from_array(ours[key], compression_method=method)
        self.has_replaced_arrays = True
        return self.add(random)

    def report(self, random):
        if random.integers(2):
            return Act(lambda buffer: buffer.size())
        return Act(lambda ours: len(ours.memory_report().keys), lambda oracle: len(leaves(oracle.observations)))

    def decode_on(self, random):
        """Without a device, this only narrows what ``auto`` chooses from."""
        place = str(random.choice(["cpu", "gpu"]))
        return Act(lambda ours: setattr(ours, "decode_on", place), lambda _: None)
