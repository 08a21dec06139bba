"""The ``decode_on`` option, which every buffer has.

``sb3buf.gpu`` loads torch, which a ``TrajectoryBuffer`` does without, so it is imported only where it is needed.
"""

import warnings
from collections.abc import Collection
from typing import TYPE_CHECKING

import numpy as np

from sb3buf.codecs.options import DecodeOn, check_decode_on
from sb3buf.storage.atomic import atomically
from sb3buf.storage.fields import HoldsFields
from sb3buf.storage.keys import Key

if TYPE_CHECKING:
    import torch as th


class ChoosesDecoder(HoldsFields):
    """A buffer whose batches are decoded either on the host or on its ``device``."""

    @property
    def decode_on(self) -> DecodeOn:
        """Where batches are decoded. Files and pickles do not hold this, so assign it again after loading."""
        return "cpu" if self._fields.device_codecs is None else "gpu"

    @decode_on.setter
    def decode_on(self, where: DecodeOn) -> None:
        check_decode_on(where)
        if where == "cpu":
            atomically(self._fields.suit_device, None)
            return
        from sb3buf.gpu.batches import load_kernels
        from sb3buf.gpu.support import CODECS, runs_kernels

        device = self._batch_device()
        if runs_kernels(device):
            load_kernels()
        else:  # this is no error, so that a model that was trained on a GPU opens anywhere
            warnings.warn(
                f"decode_on='gpu' needs a CUDA device, so batches are decoded on the host while the buffer's device "
                f"is {device}.",
                RuntimeWarning,
                stacklevel=3,
            )
        atomically(self._fields.suit_device, CODECS)

    def _gather_tensors(self, slots: np.ndarray, keys: Collection[Key] | None) -> "dict[Key, th.Tensor]":
        """The items at some slots, as tensors on the buffer's device."""
        from sb3buf.gpu.batches import gather

        (row,), _ = gather(self._fields, [slots], self._batch_device(), keys=keys)
        return row

    def _as_tensor(self, array: np.ndarray) -> "th.Tensor":
        """An array that nothing else will use, as a tensor on the buffer's device."""
        from sb3buf.gpu.batches import gather

        _, (tensor,) = gather(self._fields, [], self._batch_device(), [array], keys=())
        return tensor

    def _batch_device(self) -> "th.device":
        from sb3buf.gpu.support import resolve_device

        return resolve_device(getattr(self, "device", None))
