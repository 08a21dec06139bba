"""What the learner has done to an env, so that a new one can take its place."""

_MOST_BYTES = 64 << 20
_CALL_OVERHEAD = 64  # bytes that Python needs to keep a call


class History:
    """The packed calls that built and changed one env, in order."""

    def __init__(self, build: bytes) -> None:
        self._calls = [build]
        self._attributes: dict[str, bytes] = {}  # set since the last of the other calls
        self._size = 0
        self.obstacle: str | None = None  # why these calls would not restore the env

    def calls(self) -> list[bytes]:
        return [*self._calls, *self._attributes.values()]

    def add(self, call: bytes, attribute: str | None = None) -> None:
        """Keep a call. One that sets an ``attribute`` replaces the last that did, unless a method may have read it."""
        if self.obstacle:
            return
        if attribute is not None:
            self._attributes.pop(attribute, None)
            self._attributes[attribute] = call
            return
        for kept in [*self._attributes.values(), call]:
            self._calls.append(kept)
            self._size += len(kept) + _CALL_OVERHEAD
        self._attributes.clear()
        if self._size > _MOST_BYTES:
            self.give_up(
                f"the calls that changed it take over {_MOST_BYTES >> 20} MiB. "
                "Use set_attr for a value that changes often, since only the latest is kept"
            )

    def give_up(self, obstacle: str) -> None:
        self.obstacle = self.obstacle or obstacle
        self._calls.clear()
        self._attributes.clear()
