"""SAC that replays transitions by the size of their latest error, and weighs the critics' loss to undo the bias."""

import numpy as np
import torch as th
from stable_baselines3 import SAC
from stable_baselines3.common.utils import polyak_update

import sb3buf

STEPS, LEARNING_STARTS, BUFFER_SIZE, BATCH_SIZE, WIDTH = 200, 100, 50_000, 64, 64
ALPHA, FIRST_BETA = 0.6, 0.4


class PrioritizedSAC(sb3buf.compressed(SAC)):
    """It learns the weight of entropy, as SAC does by default, and has no gSDE."""

    def train(self, gradient_steps: int, batch_size: int = 64) -> None:
        self.policy.set_training_mode(True)
        self._update_learning_rate([self.actor.optimizer, self.critic.optimizer, self.ent_coef_optimizer])
        beta = 1 - (1 - FIRST_BETA) * max(self._current_progress_remaining, 0)

        for _ in range(gradient_steps):
            batch = self.replay_buffer.sample(batch_size, self._vec_normalize_env, beta=beta)
            actions, log_probs = self.actor.action_log_prob(batch.observations)
            log_probs = log_probs[:, None]
            temperature = self.log_ent_coef.detach().exp()
            descend(self.ent_coef_optimizer, -(self.log_ent_coef * (log_probs + self.target_entropy).detach()).mean())

            with th.no_grad():
                next_actions, next_log_probs = self.actor.action_log_prob(batch.next_observations)
                next_values = least(self.critic_target(batch.next_observations, next_actions))
                next_values -= temperature * next_log_probs[:, None]
                discounts = self.gamma if batch.discounts is None else batch.discounts
                targets = batch.rewards + (1 - batch.dones) * discounts * next_values

            # These are the lines that differ from SAC's. There is a column of errors for each critic.
            errors = th.cat(self.critic(batch.observations, batch.actions), dim=1) - targets
            descend(self.critic.optimizer, 0.5 * (batch.weights * errors**2).mean(dim=0).sum())
            self.replay_buffer.update_priorities(batch.indices, errors.abs().mean(dim=1) + 1e-6)

            values = least(self.critic(batch.observations, actions))
            descend(self.actor.optimizer, (temperature * log_probs - values).mean())
            if self._n_updates % self.target_update_interval == 0:
                polyak_update(self.critic.parameters(), self.critic_target.parameters(), self.tau)
                polyak_update(self.batch_norm_stats, self.batch_norm_stats_target, 1.0)
            self._n_updates += 1


def least(values: tuple[th.Tensor, ...]) -> th.Tensor:
    return th.cat(values, dim=1).amin(dim=1, keepdim=True)


def descend(optimizer: th.optim.Optimizer, loss: th.Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def build(algorithm: type[SAC], alpha: float, seed: int = 0) -> SAC:
    return algorithm(
        "MlpPolicy",
        "Pendulum-v1",
        buffer_size=BUFFER_SIZE,
        learning_starts=LEARNING_STARTS,
        batch_size=BATCH_SIZE,
        learning_rate=1e-3,
        replay_buffer_class=sb3buf.CompressedPrioritizedReplayBuffer,
        replay_buffer_kwargs={"alpha": alpha},
        policy_kwargs={"net_arch": [WIDTH, WIDTH]},
        seed=seed,
        device="cpu",
    )


if __name__ == "__main__":
    # Without priorities, this is SB3's SAC.
    ours = build(PrioritizedSAC, alpha=0).learn(LEARNING_STARTS + 10)
    stock = build(SAC, alpha=0).learn(LEARNING_STARTS + 10)
    th.testing.assert_close(ours.policy.state_dict(), stock.policy.state_dict())

    buffer = build(PrioritizedSAC, ALPHA).learn(STEPS).replay_buffer
    held = buffer.priorities
    drawn = held[buffer.sample(10_000).indices]
    print(f"The mean error is {held.mean():.2f} in the buffer, and {drawn.mean():.2f} in its batches.")
    assert len(np.unique(held)) > len(held) / 2 and drawn.mean() > 1.1 * held.mean()
