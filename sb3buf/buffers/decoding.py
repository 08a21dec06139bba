"""The ``decode_on`` option, which every buffer has."""

from typing import Literal

from sb3buf.storage.fields import HoldsFields

DecodeOn = Literal["cpu", "gpu"]


class ChoosesDecoder(HoldsFields):
    @property
    def decode_on(self) -> DecodeOn:
        """Where batches are decoded. Files and pickles do not hold this, so assign it again after loading."""
        return "cpu"

    @decode_on.setter
    def decode_on(self, place: DecodeOn) -> None:
        if place != "cpu":
            raise ValueError(f"decode_on must be 'cpu', not {place!r}")
