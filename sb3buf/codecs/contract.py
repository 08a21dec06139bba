"""What a codec is, be it ours or a user's. docs/codecs.md has examples."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from sb3buf._kernels.calls import Decoding
from sb3buf._kernels.jit import Bytes, Table
from sb3buf._kernels.tables import DECODE, JOB_END, JOB_KIND, KEYFRAME, PADDING, RAW, STEP_CONTEXT, USED

Config = Mapping[str, Any]  # a codec's id and its arguments, as JSON
Claim = Callable[[int], None]  # asks for so many more bytes of memory, and raises if the limit does not allow them

_NO_BYTES = np.zeros(0, np.uint8)


class FormatError(ValueError):
    """Encoded data, a file or a pickled state is damaged, foreign, or from a newer sb3buf."""


def as_bytes(array: np.ndarray) -> Bytes:
    """The array's bytes in C order, flat. They are a view where the array is contiguous."""
    flat = np.asarray(array).ravel()
    return flat if flat.dtype.char == "B" else flat.view(np.uint8)


def kernel_bytes(array: np.ndarray) -> Bytes:
    """As :func:`as_bytes`, but a copy of a read-only array, for which numba would compile each kernel again."""
    flat = as_bytes(array)
    return flat if flat.flags.writeable else flat.copy()


def output_bytes(out: np.ndarray) -> Bytes:
    """A flat view of the bytes of the array that :meth:`Codec.decode` is to fill."""
    if not (isinstance(out, np.ndarray) and out.flags.c_contiguous and out.flags.writeable):
        raise ValueError("out must be a writable, C-contiguous NumPy array of the frame's shape and dtype")
    return as_bytes(out)


class FrameType:
    """The ``shape``, ``dtype`` and ``nbytes`` that every frame of a batch has.

    A frame can be seen as ``planes`` pictures of ``area`` elements each, or as ``height`` rows of ``width`` bytes.
    """

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.shape = shape
        self.dtype = dtype
        self.planes = math.prod(shape[:-2])
        self.area = math.prod(shape[-2:])
        self.height = math.prod(shape[:-1])
        self.width = math.prod(shape[-1:]) * dtype.itemsize
        self.nbytes = self.height * self.width


class Traits(NamedTuple):
    """What a codec promises. Each promise lets a store do less work, or do it faster."""

    lossless: bool = False  #: It changes no bit, so frames are not decoded and compared as they are written.
    any_values: bool = False  #: It is blind to what values mean, so it may be given a table's numbers instead.
    any_order: bool = False  #: It is blind to where bytes lie, so it may be given interleaved pixels instead of planes.
    thread_safe: bool = False  #: Several threads may decode at once.
    releases_gil: bool = False  #: It releases the GIL for a whole batch, so threads pay even on short records.
    learns: bool = False  #: Records shrink as its context grows, so a short trial does not show its real size.
    uses_team: bool = False  #: It is a built-in kernel, so torch's threads can share its one call.


BYTE_TRAITS = Traits(lossless=True, any_values=True, thread_safe=True)


@dataclass(eq=False, slots=True)
class Batch:
    """What :meth:`Codec.decode_batch` is given: the records to decode, and the places for their frames.

    Most codecs need only :meth:`records`. A compiled kernel reads the plan, the blocks that it names (as a table and as
    arrays) and the flat output; ``sb3buf/_kernels/tables.py`` has their columns.
    """

    frame: FrameType
    plan: Table
    blocks: Table
    arrays: Sequence[Bytes]
    out: Bytes

    @classmethod
    def of_record(cls, record: bytes, context: Bytes, out: np.ndarray) -> "Batch":
        """A batch that decodes one record into ``out``."""
        segment = np.frombuffer(bytes(record) + bytes(PADDING), np.uint8)
        arrays = [_NO_BYTES, segment, context]  # block 0 stands for no block
        blocks = np.array([(array.ctypes.data, array.size, array.size, 0, 0) for array in arrays], np.int64)
        plan = np.array([(DECODE, 1, 0, len(record), 2, 0)], np.int64)
        return cls(FrameType(out.shape, out.dtype), plan, blocks, arrays, as_bytes(out))

    def records(self) -> Iterator[tuple[bytes, Bytes, np.ndarray]]:
        """For each frame: its record, the context that the record was written against, and the array to fill."""
        for operation, segment, start, stop, block, target in self.plan.tolist():
            if operation == DECODE:
                record = self.arrays[segment][start:stop].tobytes()
                context = self.arrays[block][: self.blocks[block, USED]] if block else _NO_BYTES
                yield record, context, np.ndarray(self.frame.shape, self.frame.dtype, self.out, target)


class Codec(ABC):
    """Turns one frame into bytes and back, losing nothing.

    A subclass sets ``name``, implements :meth:`encode` and :meth:`decode`, and keeps each argument of
    its constructor in a public attribute of the same name. Pass it to :func:`register`. The rest is optional.
    """

    name: ClassVar[str]  #: What ``compression_method`` and files call it.
    traits: ClassVar[Traits] = Traits()  #: Its promises. A subclass does not inherit them.

    @abstractmethod
    def encode(self, frame: np.ndarray) -> bytes:
        """Encode an array of any shape."""

    @abstractmethod
    def decode(self, data: bytes, out: np.ndarray) -> np.ndarray:
        """Fill and return ``out``, a C-contiguous array with the encoded frame's shape and dtype."""

    def get_config(self) -> dict[str, Any]:
        """JSON from which :func:`get` rebuilds this codec. Its ``id`` promises a format."""
        arguments = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        return {"id": self.name, **arguments}

    def suits(self, frame: FrameType) -> bool:
        """Whether the codec can encode such frames. A store keeps others raw."""
        return True

    def decoding_time(self, frame: FrameType, size: float) -> float:
        """About how many nanoseconds a record of ``size`` bytes takes. Declared, so that choices are repeatable."""
        return 2000 + 0.2 * frame.nbytes + 2.5 * size

    def start_encoding(self, frame: FrameType, streams: int, claim: Claim) -> "Encoder":
        """An encoder for ``streams`` sequences of frames, which calls ``claim(n)`` before it holds n more bytes."""
        return Encoder(self, frame)

    def decode_batch(self, batch: Batch) -> None:
        """Decode every record of a batch."""
        for record, _, out in batch.records():
            decoded = self.decode(record, out)
            if decoded is not out and decoded is not None:
                out[...] = decoded

    def decoding(self, frame: FrameType) -> Decoding | None:
        """The kernel that a read calls in place of :meth:`decode_batch`, if the codec ``uses_team``.

        :meta private:
        """
        return None

    def context_ranges(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        """For each step of the plan, where the part of its context that it may read starts, and where it stops.

        A store on disk asks the system for those bytes ahead of time.
        """
        contexts = batch.plan[:, STEP_CONTEXT]
        return np.zeros_like(contexts), batch.blocks[contexts, USED]

    def __init_subclass__(cls) -> None:
        if "traits" not in vars(cls):
            cls.traits = Traits()  # a parent's promises were about its own code

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Codec) and self.get_config() == other.get_config()

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        arguments = [f"{name}={value!r}" for name, value in self.get_config().items() if name != "id"]
        return f"{self.name}({', '.join(arguments)})"


@dataclass(eq=False)
class Context:
    """Bytes that many records refer to, such as a dictionary: the first ``used`` of the uint8 array ``data``.

    They are only ever appended to, if need be in a larger array. To start afresh, an encoder makes a new Context.
    """

    data: Bytes
    used: int


class Encoder:
    """Encodes a store's frames, a batch at a time. An encoder may keep a ``context``, which the store saves."""

    context: Context | None = None  #: The :class:`Context` that the newest records refer to, if any.

    def __init__(self, codec: Codec, frame: FrameType) -> None:
        self.codec = codec
        self.frame = frame

    @property
    def nbytes(self) -> int:
        """The memory that is held between calls, apart from the context."""
        return 0

    def encode_batch(self, frames: list[np.ndarray], streams: list[int]) -> list[bytes]:
        """A record for each frame, which is the newest of its stream."""
        return [self.codec.encode(frame) for frame in frames]

    def forget(self) -> None:
        """Make the next record of every stream a keyframe."""

    def run(self, frames: Bytes, jobs: Table) -> tuple[Bytes, int]:
        """Encode the first rows of a table of jobs, against one context. Returns their payload and their number."""
        readable = frames.view(self.frame.dtype).reshape(-1, *self.frame.shape)
        readable.flags.writeable = False
        rows = jobs.tolist()

        # Blank and repeated frames need no record.
        wanted = [readable[number, ...] for _, number, kind, _ in rows if kind == KEYFRAME]
        streams = [stream for stream, _, kind, _ in rows if kind == KEYFRAME]
        encoded = zip(wanted, self.encode_batch(wanted, streams), strict=True)

        payload = bytearray()
        for job, row in enumerate(rows):
            if row[JOB_KIND] == KEYFRAME:
                frame, record = next(encoded)
                if not self.codec.traits.lossless:
                    self._verify(record, frame)
                if len(record) < frame.nbytes:
                    payload += record
                else:
                    jobs[job, JOB_KIND] = RAW
            jobs[job, JOB_END] = len(payload)
        return np.frombuffer(payload, np.uint8), len(jobs)

    def context_bytes(self) -> Bytes:
        """The part of the context that is in use, which is empty if there is none."""
        return self.context.data[: self.context.used] if self.context else _NO_BYTES

    def _verify(self, record: bytes, frame: np.ndarray) -> None:
        if not isinstance(record, bytes | bytearray):
            raise TypeError(f"{self.codec.name}.encode must return bytes, not {type(record).__name__}")
        # Every bit starts out wrong, so that a decoder which leaves a part unwritten is caught.
        out = (~as_bytes(frame)).view(frame.dtype).reshape(frame.shape)
        self.codec.decode_batch(Batch.of_record(record, self.context_bytes(), out))
        if out.tobytes() != frame.tobytes():
            raise ValueError(f"codec {self.codec.name!r} is not lossless: a frame did not decode to its own bytes")
