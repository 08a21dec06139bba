"""``none`` on the device. Stores write it as raw records, but the format also lets it have keyframes."""

import numpy as np

from sb3buf.codecs.contract import FrameType
from sb3buf.gpu._blockwise import read
from sb3buf.gpu._jobs import HEIGHT, WIDTH
from sb3buf.gpu._runtime import THREADS, cuda, device_function, view


def work_bytes(frame: FrameType, longest: int) -> int:
    return 0


@device_function
def decode(record: np.ndarray, context: int, context_bytes: int, canvas: int, work: int, settings: np.ndarray) -> bool:
    frame = view(canvas, settings[HEIGHT] * settings[WIDTH], np.uint8)
    for i in range(cuda.threadIdx.x, len(frame), THREADS):
        frame[i] = read(record, i)
    return len(record) == len(frame)
