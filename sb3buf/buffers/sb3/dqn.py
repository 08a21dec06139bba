"""DQN with prioritized replay."""

from typing import Any

import numpy as np
import torch as th
from stable_baselines3 import DQN, HerReplayBuffer
from stable_baselines3.common.type_aliases import GymEnv, Schedule
from stable_baselines3.dqn.policies import DQNPolicy

from sb3buf.buffers.priorities import exponent
from sb3buf.buffers.sb3.algorithms import compressed
from sb3buf.buffers.sb3.conversion import REPLACEABLE
from sb3buf.buffers.sb3.prioritized import DEFAULT_ALPHA, CompressedPrioritizedReplayBuffer, PrioritizedSamples
from sb3buf.buffers.sb3.replay import CompressedReplayBuffer

_NUMBERS = "alpha", "beta", "final_beta", "priority_epsilon"


class PrioritizedDQN(compressed(DQN)):  # type: ignore[misc]
    """``compressed(DQN)`` that replays transitions by the size of their latest error (Schaul et al., 2016).

    It takes the arguments of SB3's DQN and of :func:`compressed`, and:

    :param alpha: how much priorities count. With 0, draws are uniform and every weight is 1.
    :param beta: the exponent of the importance weights when ``learn`` starts. Or the whole schedule, as a function of
        the progress that remains, which falls from 1 to 0.
    :param final_beta: the exponent when ``learn`` ends. It moves there in a straight line.
    :param priority_epsilon: added to each absolute error, so that every transition can still be drawn.
    :param double_q: let the online network choose the next action, and the target network value it.

    Each of these is also an attribute, and assigning to it takes effect from the next call of ``train``.
    """

    # alpha is saved with the model and not with its buffer's arguments, so other DQNs load it as uniform.
    _shared_settings = "gamma", "n_steps", "alpha"

    def __init__(
        self,
        policy: str | type[DQNPolicy],
        env: GymEnv | str,
        *args: Any,
        alpha: float = DEFAULT_ALPHA,
        beta: float | Schedule = 0.4,
        final_beta: float = 1.0,
        priority_epsilon: float = 1e-6,
        double_q: bool = False,
        **kwargs: Any,
    ) -> None:
        self.alpha = alpha
        self.beta = beta
        self.final_beta = final_beta
        self.priority_epsilon = priority_epsilon
        self.double_q = double_q
        super().__init__(policy, env, *args, **kwargs)

    def __setattr__(self, name: str, value: object) -> None:
        is_schedule = name == "beta" and callable(value)
        if name in _NUMBERS and not is_schedule:
            value = exponent(value, name)
        super().__setattr__(name, value)

    def _setup_model(self) -> None:
        for name in _NUMBERS:  # SB3's load goes round __setattr__, which checks them
            setattr(self, name, getattr(self, name))
        self.alpha = self.replay_buffer_kwargs.get("alpha", self.alpha)
        super()._setup_model()

    def _new_buffer(self) -> CompressedReplayBuffer:
        chosen = self.replay_buffer_class
        can_have_priorities = chosen in REPLACEABLE or issubclass(chosen, CompressedPrioritizedReplayBuffer)
        if not can_have_priorities or issubclass(chosen, HerReplayBuffer):
            raise TypeError(
                f"PrioritizedDQN cannot use a {chosen.__name__}. Leave replay_buffer_class out, or derive yours from "
                "CompressedPrioritizedReplayBuffer"
            )
        return super()._new_buffer(alpha=self.alpha)

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        buffer = self.replay_buffer
        if not isinstance(buffer, CompressedPrioritizedReplayBuffer):
            raise TypeError(
                f"PrioritizedDQN cannot learn from a {type(buffer).__name__}, which has no priorities. Open a saved "
                "buffer with load_replay_buffer, which adds them"
            )
        buffer.was_prioritized = True  # by the loop below, however many batches a callback has drawn first
        self.check_buffer(buffer)
        self.policy.set_training_mode(True)
        self._update_learning_rate(self.policy.optimizer)
        beta = self._present_beta()

        losses = []
        for _ in range(gradient_steps):
            batch = buffer.sample(batch_size, self._vec_normalize_env, beta=beta)
            targets = self._targets(batch)
            values = self.q_net(batch.observations).gather(1, batch.actions.long())

            # Each transition's error is its new priority, and its weight undoes the bias of drawing by priority.
            errors = (values.detach() - targets).abs()
            buffer.update_priorities(batch.indices, errors + self.priority_epsilon)
            huber = th.nn.functional.smooth_l1_loss(values, targets, reduction="none")
            loss = (batch.weights * huber).mean()
            losses.append(loss.item())

            self.policy.optimizer.zero_grad()
            loss.backward()
            th.nn.utils.clip_grad_norm_(self.policy.parameters(), self.max_grad_norm)
            self.policy.optimizer.step()

        self._n_updates += gradient_steps
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self.logger.record("train/loss", np.mean(losses))
        self.logger.record("train/beta", beta)

    def _present_beta(self) -> float:
        remaining = max(self._current_progress_remaining, 0)  # the last rollout may overshoot
        if callable(self.beta):
            return float(self.beta(remaining))
        return self.final_beta + (self.beta - self.final_beta) * remaining

    @th.no_grad()
    def _targets(self, batch: PrioritizedSamples) -> th.Tensor:
        next_values = self.q_net_target(batch.next_observations)
        ranking = self.q_net(batch.next_observations) if self.double_q else next_values
        best_values = next_values.gather(1, ranking.argmax(dim=1, keepdim=True))
        discounts = self.gamma if batch.discounts is None else batch.discounts
        return batch.rewards + (1 - batch.dones) * discounts * best_values
