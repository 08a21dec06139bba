"""A policy network for class masks that trains on a CPU. Saved models name this module."""

import torch
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

_EMBEDDING = 4  # how many numbers stand for a class


class MaskCNN(BaseFeaturesExtractor):
    """Subsample a mask, embed its classes, and apply two small convolutions.

    Use it as ``policy_kwargs={"features_extractor_class": MaskCNN}``. Class values are names, not
    amounts, so each is looked up in a learned table.

    :param observation_space: a Box ``(frames, height, width)`` whose upper bound is the last class.
    :param features_dim: the length of the output vector.
    :param stride: keep one pixel in this many, along each axis.
    """

    def __init__(self, observation_space: spaces.Box, features_dim: int = 128, stride: int = 4) -> None:
        space = observation_space
        # SB3 divides a Box that ends at 255 by 255, and one that ends at 1 holds fractions.
        if not isinstance(space, spaces.Box) or len(space.shape) != 3 or not 1 < space.high.max() < 255:
            raise ValueError(f"MaskCNN needs (frames, height, width) masks of 3 to 255 classes, not {space}")
        frames, height, width = space.shape
        if stride < 1 or min(height, width) < 10 * stride:
            raise ValueError(f"stride must be positive and leave 10×10 of {height}×{width}, not {stride}")
        super().__init__(space, features_dim)
        self.stride = stride
        classes = int(space.high.max()) + 1
        self.embedding = nn.Parameter(torch.randn(classes, _EMBEDDING))
        self.convolutions = nn.Sequential(
            nn.Conv2d(frames * _EMBEDDING, 16, kernel_size=4, stride=4),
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

    def _convolve(self, masks: torch.Tensor) -> torch.Tensor:
        classes = masks[:, :, :: self.stride, :: self.stride].long()
        batch, _, height, width = classes.shape
        # Look each pixel's class up. On a CPU, gather's gradient is much faster than nn.Embedding's.
        index = classes.reshape(batch, 1, -1).expand(-1, _EMBEDDING, -1)
        planes = self.embedding.T.expand(batch, -1, -1).gather(2, index)
        return self.convolutions(planes.reshape(batch, -1, height, width))
