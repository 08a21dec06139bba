"""Taking over arrays that a user has put in a buffer, as in ``buffer.observations = mine``."""

from collections.abc import Mapping, Sequence

import numpy as np

from sb3buf.storage.decoder import is_decoded
from sb3buf.storage.field import Array, checked_array, field_over
from sb3buf.storage.fields import Fields
from sb3buf.storage.keys import Key
from sb3buf.storage.views import DecodedView


def adopt(fields: Fields, columns: Sequence[Mapping[Key, Array]]) -> None:
    """Have the fields use these arrays, just as they are, in place of their own; or raise and change nothing."""
    arrays: list[Array] = []
    for column in columns:
        arrays += [checked_array(key, array) for key, array in column.items()]
    sizes = {array.shape[:2] for array in arrays}
    if len(sizes) > 1:
        raise ValueError(f"the arrays of a buffer must all have the same (rows, envs), not {sorted(sizes)}")

    # What was read from a compressed array takes its place, so writes belong there from here on.
    for array in arrays:
        if isinstance(array, DecodedView):
            array.drop_source()
        elif isinstance(array, np.ndarray) and is_decoded(array):
            array.flags.writeable = True

    by_key = {}
    for key, field in fields.by_key.items():
        by_key[key] = field_over(field.spec, [column[key] for column in columns])
    fields.replace(by_key)
