"""Steps that are made from frames which have been played already."""

from collections.abc import Iterator

import cv2
import numpy as np

from benchmarks.recording import Header, Player, Step
from benchmarks.workloads import Workload

Derived = tuple[Header, Iterator[Step]]
_SMALL = 28


def rendered(frames: np.ndarray, first: np.ndarray, stack: int) -> Derived:
    """One env's steps from what ``games`` records. SB3 transposes only uint8 images."""
    height, width, channels = frames.shape[1:]
    image = frames.dtype == np.uint8
    shape = (stack * channels, height, width) if image else (height, width, stack * channels)
    high = {"uint8": 255, "bool": 1}.get(frames.dtype.name, np.inf)
    header = Header(shape, frames.dtype.name, high, stack > 1, image, actions=2, n_envs=1, stack=stack)
    ends = np.append(first[1:], False)
    rows = ((frames[i - 1 : i], frames[i : i + 1], ends[i : i + 1]) for i in np.flatnonzero(~first))
    return header, _steps(header, rows)


def grey(screens: Workload) -> Derived:
    """RGB screens as SB3's Atari wrappers would leave them: grey, 84×84 and in stacks of four."""

    def warp(obs: np.ndarray) -> np.ndarray:
        greys = (cv2.cvtColor(screen, cv2.COLOR_RGB2GRAY) for screen in obs.transpose(0, 2, 3, 1))
        return np.stack([cv2.resize(screen, (84, 84), interpolation=cv2.INTER_AREA) for screen in greys])[..., None]

    header = screens.header._replace(shape=(4, 84, 84), stacked=True)
    return header, _steps(header, ((warp(step.obs), warp(step.next_obs), step.done) for step in screens.replay()))


def small(masks: Workload, workload: Workload) -> Derived:
    """The masks at 28×28, by nearest neighbour. Their envs are joined into a ring, and ours start evenly around it."""
    header = masks.header
    ys, xs = ((2 * np.arange(_SMALL) + 1) * side // (2 * _SMALL) for side in header.shape[1:])
    scaled = (
        (step.obs[..., ys[:, None], xs], step.next_obs[..., ys[:, None], xs], step.done) for step in masks.replay()
    )
    obs, next_obs, done = (np.concatenate(np.stack(part, 1)) for part in zip(*scaled, strict=True))
    done[masks.steps - 1 :: masks.steps] = True
    starts = np.arange(workload.n_envs) * len(done) // workload.n_envs
    places = ((starts + step) % len(done) for step in range(workload.steps))
    header = header._replace(shape=obs.shape[1:], n_envs=workload.n_envs)
    return header, _steps(header, ((obs[at], next_obs[at], done[at]) for at in places))


def _steps(header: Header, rows: Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]) -> Iterator[Step]:
    """Stacks each step's frames before and after it. Actions and rewards are zero."""
    player, record = Player(header), np.zeros(header.n_envs, header.record)
    for before, record["frame"], record["done"] in rows:
        yield player.step(before[player.starting], record)
