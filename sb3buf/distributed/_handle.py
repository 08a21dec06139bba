"""The learner's hold on one Ray actor: starting it, and replacing it by one whose envs are as the dead one's were."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import ray
from ray.exceptions import NodeDiedError, ObjectLostError, OutOfMemoryError, RayActorError, RayError, RayTaskError

from sb3buf.distributed._actor import EnvGroup, Messages

_DEATHS = (RayActorError, OutOfMemoryError, NodeDiedError, ObjectLostError)  # how Ray says that an actor is gone
_LARGEST_HISTORY = 64 << 20  # bytes
_CALL_OVERHEAD = 64  # the bytes that Python needs to keep a call


class History:
    """The calls that built and changed one env, in order."""

    def __init__(self, build: bytes) -> None:
        self.obstacle: str | None = None  # why these calls would not restore the env
        self.rng = np.random.default_rng()  # for the seeds of a restarted env
        self._calls = [build]
        self._assignments: dict[str, bytes] = {}  # the attributes that were set after the last of the other calls
        self._size = 0

    def calls(self) -> list[bytes]:
        return [*self._calls, *self._assignments.values()]

    def add(self, call: bytes, attribute: str | None = None) -> None:
        """Keep a call. One that sets an ``attribute`` replaces the last that did, unless a method may have read it."""
        if self.obstacle:
            return
        if attribute is not None:
            self._assignments.pop(attribute, None)
            self._assignments[attribute] = call
            return
        for kept in [*self._assignments.values(), call]:
            self._calls.append(kept)
            self._size += len(kept) + _CALL_OVERHEAD
        self._assignments.clear()
        if self._size > _LARGEST_HISTORY:
            self.give_up(
                f"the calls that changed it take over {_LARGEST_HISTORY >> 20} MiB. "
                "Use set_attr for a value that changes often, since only the latest is kept"
            )

    def give_up(self, obstacle: str) -> None:
        """Note that the env cannot be restored. The first reason is the one that is reported."""
        if not self.obstacle:
            self.obstacle = obstacle
        self._calls.clear()
        self._assignments.clear()


@dataclass(eq=False)
class GroupHandle:
    """An actor and the envs that it runs. The actor begins to start at once, and ``await_start`` waits for it."""

    envs: dict[int, History]  # by number
    messages: Messages
    options: dict  # Ray's, for the actor
    max_restarts: int
    start_timeout: float
    death: RayError | None = None  # the latest, until a new actor has restored every env
    deaths: int = 0  # since the last good step
    lost: str = ""  # why its episodes ended, until a step or a reset has said so

    def __post_init__(self) -> None:
        self._start()

    def await_start(self) -> None:
        """Wait until the actor has built its envs, or has died."""
        _, late = ray.wait([self._started], timeout=self.start_timeout)
        if late:
            ray.kill(self.actor)  # or closing would wait for it too
            raise TimeoutError(
                f"the actor for envs {list(self.envs)} did not start within start_timeout={self.start_timeout} s. "
                f"It asks for {self.options}, and the cluster has {ray.available_resources()} free"
            )
        if self.receive(self._started):
            self.death = None

    def receive(self, reply: ray.ObjectRef) -> Any:
        """Wait for a reply of the actor, which is None if it has died."""
        try:
            return ray.get(reply)
        except RayTaskError:  # first, since it also has the class of whatever the env raised
            raise
        except _DEATHS as error:
            self.lost = f"the actor for envs {list(self.envs)} died"
            self.death = error
            self.deaths += 1
            return None

    def revive(self) -> None:
        """Replace the actor if it is dead. If this raises, it stays dead, and the next call tries again."""
        while self.death is not None:
            # The actor may be out of reach, or hold envs that were restored in part.
            # It can answer for a moment after this, which is why `death` stays set.
            ray.kill(self.actor)
            for env, history in self.envs.items():
                if history.obstacle:
                    message = f"{self.lost}, and env {env} cannot be restored: {history.obstacle}"
                    raise RuntimeError(message) from self.death
            if self.deaths > self.max_restarts:
                message = f"{self.lost}, and max_restarts={self.max_restarts} is used up without a completed step"
                raise RuntimeError(message) from self.death
            message = f"{self.lost}. It is being restarted, and its episodes end as truncated. Ray says: {self.death}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
            self._start()
            self.await_start()

    def _start(self) -> None:
        calls = {env: history.calls() for env, history in self.envs.items()}
        actor_class: Any = ray.remote(EnvGroup)
        self.actor = actor_class.options(**self.options).remote(self.messages.sample)
        self._started = self.actor.build.remote(self.messages.pack(calls))
