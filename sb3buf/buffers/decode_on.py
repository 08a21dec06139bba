"""The ``decode_on`` option, which every buffer has."""

import warnings
from collections.abc import Collection
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from sb3buf.storage.atomic import finish
from sb3buf.storage.fields import HoldsFields, Row

if TYPE_CHECKING:
    import torch as th

DecodeOn = Literal["cpu", "gpu"]


class ChoosesDecoder(HoldsFields):
    @property
    def decode_on(self) -> DecodeOn:
        """Where batches are decoded. Files and pickles do not hold this, so assign it again after loading."""
        return "cpu" if self._fields.device_codecs is None else "gpu"

    @decode_on.setter
    def decode_on(self, place: DecodeOn) -> None:
        if place not in ("cpu", "gpu"):
            raise ValueError(f"decode_on must be 'cpu' or 'gpu', not {place!r}")
        if place == "cpu":
            finish(self._fields.suit_device, None)
            return
        from sb3buf.gpu import batches, support

        if support.runs_kernels(device := self._batch_device()):
            batches.load_kernels()
        else:  # no error, so that a model that was trained on a GPU opens anywhere
            warnings.warn(
                f"decode_on='gpu' needs a CUDA device, so batches are decoded on the host while the buffer's device "
                f"is {device}.",
                RuntimeWarning,
                stacklevel=3,
            )
        finish(self._fields.suit_device, support.CODECS)

    def _gather_tensors(self, slots: np.ndarray, keys: Collection[Any] | None = None) -> Row:
        from sb3buf.gpu.batches import gather

        return gather(self._fields, [slots], self._batch_device(), keys=keys)[0][0]

    def _as_tensor(self, array: np.ndarray) -> "th.Tensor":
        from sb3buf.gpu.batches import gather

        return gather(self._fields, [], self._batch_device(), [array], keys=())[1][0]

    def _batch_device(self) -> "th.device":
        """Where tensors go: the buffer's ``device``."""
        from sb3buf.gpu.support import resolve_device

        return resolve_device(getattr(self, "device", None))
