"""Ways to keep the cameras workload on disk, each as a torch dataset of one observation and 16 actions a sample."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from PIL import Image
from torch.utils.data import Dataset

import sb3buf

COLOUR, IMAGES, CHUNK = ("front", "wrist"), ("front", "wrist", "depth"), 16
Steps = Mapping[str, np.ndarray]


def ours(steps: Steps, folder: Path) -> Dataset[Any]:
    sb3buf.save(sb3buf.TrajectoryBuffer.from_arrays(steps, env_axis=False), folder / "steps.sb3buf")
    offsets = {name: [0] for name in (*IMAGES, "state")} | {"action": range(CHUNK)}
    return sb3buf.load(folder / "steps.sb3buf", mmap=True).as_dataset(offsets=offsets)


class Peer(Dataset[Any]):
    """Only images are read from its files. The small arrays wait in memory, with each sample's rows worked out."""

    def __init__(self, steps: Steps, folder: Path) -> None:
        small = {name: np.array(it) for name, it in steps.items() if name not in IMAGES}
        np.savez(folder / "small.npz", **small)
        numbers, lasts = np.arange(len(small["action"])), np.flatnonzero(np.append(small["truncated"][:-1], True))
        wanted = numbers[:, None] + np.arange(CHUNK)
        self.rows = np.minimum(wanted, lasts[lasts.searchsorted(numbers), None])
        self.is_pad, self.small, self.folder = self.rows != wanted, small, folder

    def __len__(self) -> int:
        return len(self.rows)

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, np.ndarray]]:
        images = {name: self.read(name, indices) for name in IMAGES}
        return [
            {name: it[at][None] for name, it in images.items()}
            | {"state": self.small["state"][index, None], "action": self.small["action"][self.rows[index]]}
            | {"action_is_pad": self.is_pad[index]}
            for at, index in enumerate(indices)
        ]

    def read(self, name: str, indices: Sequence[int]) -> Sequence[np.ndarray]:
        raise NotImplementedError


class Hdf5(Peer):
    def __init__(self, steps: Steps, folder: Path) -> None:
        super().__init__(steps, folder)
        with h5py.File(folder / "steps.h5", "w") as file:
            for name in IMAGES:
                chunk = (1, *steps[name].shape[1:])
                file.create_dataset(name, data=steps[name], chunks=chunk, compression="gzip", shuffle=name == "depth")
        self.arrays = dict(h5py.File(folder / "steps.h5"))

    def read(self, name: str, indices: Sequence[int]) -> Sequence[np.ndarray]:
        return [self.arrays[name][index] for index in indices]


class Zarr(Peer):
    def __init__(self, steps: Steps, folder: Path, codec: str) -> None:
        import zarr

        super().__init__(steps, folder)
        group, blosc = zarr.open_group(folder / "steps.zarr"), zarr.codecs.BloscCodec(cname=codec, clevel=5)
        self.arrays = {
            name: group.create_array(name, data=np.asarray(it), chunks=(1, *it.shape[1:]), compressors=blosc)
            for name, it in steps.items()
            if name in IMAGES
        }

    def read(self, name: str, indices: Sequence[int]) -> Sequence[np.ndarray]:
        return [self.arrays[name][index] for index in indices]  # which is several times as fast as oindex


class BareBlosc(Zarr):
    """Reads zarr's chunk files without zarr, which shows how fast any version of that could be."""

    def read(self, name: str, indices: Sequence[int]) -> Sequence[np.ndarray]:
        from numcodecs import blosc

        array = self.arrays[name]
        frames = np.empty((len(indices), *array.shape[1:]), array.dtype)
        for index, frame in zip(indices, frames, strict=True):
            path = self.folder.joinpath("steps.zarr", name, "c", str(index), *"0" * frame.ndim)
            blosc.decompress(path.read_bytes(), frame)
        return frames


class Png(Peer):
    """The four bytes of a depth's float are written as the four channels of a pixel."""

    def __init__(self, steps: Steps, folder: Path, names: Sequence[str] = IMAGES) -> None:
        super().__init__(steps, folder)
        for name in names:
            for index, frame in enumerate(steps[name]):
                Image.fromarray(frame.view(np.uint8).reshape(*frame.shape[:2], -1)).save(folder / f"{name}{index}.png")

    def read(self, name: str, indices: Sequence[int]) -> Sequence[np.ndarray]:
        frames = [np.array(Image.open(self.folder / f"{name}{index}.png")) for index in indices]
        return frames if name in COLOUR else [it.view(np.float32)[..., 0] for it in frames]


class Video(Png):
    """H.264 at its default quality, with a keyframe every second frame for random access. Depth stays in PNG files."""

    def __init__(self, steps: Steps, folder: Path) -> None:
        import av

        super().__init__(steps, folder, ["depth"])
        for name in COLOUR:
            with av.open(folder / f"{name}.mp4", "w") as file:
                stream = file.add_stream("libx264", 25, {"g": "2", "bf": "0", "crf": "23"})
                stream.height, stream.width = steps[name].shape[1:3]
                for frame in steps[name]:
                    file.mux(stream.encode(av.VideoFrame.from_ndarray(np.array(frame), "rgb24")))
                file.mux(stream.encode())
        self.videos = {name: av.open(folder / f"{name}.mp4") for name in COLOUR}

    def read(self, name: str, indices: Sequence[int]) -> Sequence[np.ndarray]:
        return [self._seek(self.videos[name], it) for it in indices] if name in COLOUR else super().read(name, indices)

    @staticmethod
    def _seek(file: Any, index: int) -> np.ndarray:
        stream = file.streams.video[0]
        file.seek(time := int(index / stream.average_rate / stream.time_base), stream=stream)
        return next(it for it in file.decode(stream) if it.pts >= time).to_ndarray(format="rgb24")
