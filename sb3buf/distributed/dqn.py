"""RLlib's DQN, with the replay buffer in its checkpoints. Those name this module."""

from collections.abc import Collection
from typing import Any

from sb3buf.extras import needs_extra

with needs_extra("ray"):
    from ray.rllib.algorithms.dqn import DQN

_COMPONENT = "replay_buffer"

Components = str | Collection[str] | None


class DQNWithReplay(DQN):
    """DQN whose checkpoints include its replay buffer, which RLlib's current API stack leaves out.

    Use it as ``DQNConfig(algo_class=DQNWithReplay)``.
    """

    def get_state(self, components: Components = None, *, not_components: Components = None, **kwargs: Any) -> dict:
        state = super().get_state(components, not_components=not_components, **kwargs)
        if self.local_replay_buffer is not None and self._check_component(_COMPONENT, components, not_components):
            state[_COMPONENT] = self.local_replay_buffer.get_state()
        return state

    def set_state(self, state: dict) -> None:
        if self.local_replay_buffer is not None and _COMPONENT in state:
            self.local_replay_buffer.set_state(state[_COMPONENT])
        super().set_state(state)
