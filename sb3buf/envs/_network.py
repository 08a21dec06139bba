"""A policy network for class masks and screens that trains on a CPU. Saved models name this module."""

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

_EMBEDDING = 4  # how many numbers stand for a class


class MaskCNN(BaseFeaturesExtractor):
    """Shrink an observation, embed the classes of its masks, and apply two small convolutions.

    Use it as ``policy_kwargs={"features_extractor_class": MaskCNN}``. A channel whose upper bound is from 2 to 254 is a
    mask. Its values are names, not amounts, so each is looked up in a learned table. Any other channel, such as a
    colour or depth, holds intensities, which are scaled to end at 1.

    :param observation_space: a Box ``(channels, height, width)``.
    :param features_dim: the length of the output vector.
    :param stride: how many times smaller the picture gets along each axis. Masks are subsampled, intensities averaged.
    :param n_stack: that of a ``VecFrameStack``. It is needed only if a frame has both masks and intensities.
    """

    # The channels of each kind. A network that 0.3.0 pickled has neither attribute, and only masks.
    _masks: list[int] | slice = slice(None)
    _intensities: list[int] | None = None

    def __init__(
        self, observation_space: spaces.Box, features_dim: int = 128, stride: int = 4, n_stack: int | None = None
    ) -> None:
        space = observation_space
        if not isinstance(space, spaces.Box) or len(space.shape) != 3 or not space.is_bounded():
            raise ValueError(f"MaskCNN needs a bounded Box of (channels, height, width), not {space}")
        _, height, width = space.shape
        if stride < 1 or min(height, width) < 10 * stride:
            raise ValueError(f"stride must be positive and leave 10×10 of {height}×{width}, not {stride}")
        super().__init__(space, features_dim)
        self.stride = stride

        highest = _channel_bounds(space, n_stack)
        is_mask = (highest > 1) & (highest < 255) & (space.low.min() >= 0)
        self._masks = np.flatnonzero(is_mask).tolist()
        self._intensities = np.flatnonzero(~is_mask).tolist()
        highest[highest == 0] = 1  # no factor makes such a channel end at 1, so it stays as it is
        # SB3 has divided an image by 255 already. It leaves any other observation as it is.
        self._divisors = [1.0] if is_image_space(space) else highest[~is_mask].tolist()

        classes = int(highest[is_mask].max(initial=0)) + 1
        self.embedding = nn.Parameter(torch.randn(classes, _EMBEDDING))
        self.convolutions = nn.Sequential(
            nn.Conv2d(len(self._masks) * _EMBEDDING + len(self._intensities), 16, kernel_size=4, stride=4),
            nn.ReLU(),
            nn.Conv2d(16, 32, kernel_size=3, stride=2, padding=1),
            nn.ReLU(),
            nn.Flatten(),
        )
        with torch.no_grad():
            convolved_size = self._convolve(torch.zeros(1, *space.shape)).shape[1]
        self.linear = nn.Sequential(nn.Linear(convolved_size, features_dim), nn.ReLU())

    def forward(self, observations: torch.Tensor) -> torch.Tensor:
        return self.linear(self._convolve(observations))

    def _convolve(self, observations: torch.Tensor) -> torch.Tensor:
        planes = []
        if self._masks:
            planes.append(self._embed(observations[:, self._masks, :: self.stride, :: self.stride]))
        if self._intensities:
            averages = nn.functional.avg_pool2d(observations, self.stride, ceil_mode=True)[:, self._intensities]
            planes.append(averages / averages.new_tensor(self._divisors).reshape(-1, 1, 1))
        return self.convolutions(torch.cat(planes, dim=1))

    def _embed(self, masks: torch.Tensor) -> torch.Tensor:
        if np.issubdtype(self._observation_space.dtype, np.floating) and masks.frac().any():
            raise ValueError("a channel that ends between 1 and 255 must hold classes; scale other values to end at 1")
        batch, _, height, width = masks.shape
        # Look each pixel's class up. On a CPU, gather's gradient is much faster than nn.Embedding's.
        index = masks.long().reshape(batch, 1, -1).expand(-1, _EMBEDDING, -1)
        planes = self.embedding.T.expand(batch, -1, -1).gather(2, index)
        return planes.reshape(batch, -1, height, width)


def _channel_bounds(space: spaces.Box, n_stack: int | None) -> np.ndarray:
    """The upper bound of each channel, in the order in which an observation has them.

    ``VecFrameStack`` gives channels as a, b, a, b, but lists their bounds as a, a, b, b.
    """
    highest = space.high.max(axis=(1, 2))
    changes = np.flatnonzero(np.diff(highest)) + 1
    repeats = np.gcd.reduce(changes, initial=len(highest))
    if len(changes) and repeats > 1 and n_stack is None:
        raise ValueError(
            f"the bounds {highest.tolist()} do not tell which channels are masks, since VecFrameStack reorders them. "
            f"Give features_extractor_kwargs={{'n_stack': {repeats}}} for a stack of {repeats}, or 1 for no stack"
        )
    if n_stack is None:
        return highest
    if n_stack < 1 or repeats % n_stack:
        raise ValueError(f"the bounds {highest.tolist()} are not those of a VecFrameStack(env, {n_stack}, 'first')")
    return np.tile(highest[::n_stack], n_stack)
