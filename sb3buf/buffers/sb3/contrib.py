"""Rollout buffers for sb3-contrib's MaskablePPO and RecurrentPPO."""

from sb3buf.buffers.sb3.rollout import CompressedRollout
from sb3buf.extras import needs_extra

with needs_extra("contrib"):
    import sb3_contrib  # noqa: F401  (first, so that an error names the package)
    from sb3_contrib.common.maskable.buffers import MaskableDictRolloutBuffer, MaskableRolloutBuffer
    from sb3_contrib.common.recurrent.buffers import RecurrentDictRolloutBuffer, RecurrentRolloutBuffer


class CompressedMaskableDictRolloutBuffer(CompressedRollout, MaskableDictRolloutBuffer):  # type: ignore[misc]
    """What :class:`CompressedMaskableRolloutBuffer` builds for a Dict space."""

    _takes_dict = True


class CompressedMaskableRolloutBuffer(CompressedRollout, MaskableRolloutBuffer):  # type: ignore[misc]
    """MaskablePPO's buffer, with the arguments of :class:`CompressedRolloutBuffer`."""

    _dict_class = CompressedMaskableDictRolloutBuffer


class CompressedRecurrentDictRolloutBuffer(CompressedRollout, RecurrentDictRolloutBuffer):  # type: ignore[misc]
    """What :class:`CompressedRecurrentRolloutBuffer` builds for a Dict space."""

    _takes_dict = True


class CompressedRecurrentRolloutBuffer(CompressedRollout, RecurrentRolloutBuffer):  # type: ignore[misc]
    """RecurrentPPO's buffer. That algorithm takes no buffer class, so use :func:`compressed`."""

    _dict_class = CompressedRecurrentDictRolloutBuffer
