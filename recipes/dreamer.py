"""The replay loop of DreamerV3, with a tiny world model and random play in the place of its networks.

Windows cross episode ends. Each starts from the latent state that an earlier pass stored, and writes its own back.
They are drawn by priority, which is the model's latest error on them.
"""

import numpy as np
import torch as th
from ale_py.vector_env import AtariVectorEnv
from torch import nn

import sb3buf

STEPS, ENVS, MAX_LENGTH, BATCH_SIZE, WINDOW = 160, 2, 100, 4, 12
SIZE, LATENT, LONGEST_EPISODE = 32, 32, 150


class WorldModel(nn.Module):
    def __init__(self, choices: int) -> None:
        super().__init__()
        self.encoder, self.actions = nn.Linear(SIZE * SIZE, LATENT), nn.Embedding(choices, LATENT)
        self.cell, self.decoder = nn.GRUCell(LATENT, LATENT), nn.Linear(LATENT, SIZE * SIZE + 1)

    def forward(self, batch: dict[str, th.Tensor], is_first: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """Each window's error, and the latents of every step but the first, which gives the latent to start from."""
        images = batch["image"].flatten(2) / 255
        inputs = self.encoder(images[:, 1:]) + self.actions(batch["action"][:, :-1]) * ~is_first[:, 1:, None]
        latent, latents = batch["latent"][:, 0], []
        for step in range(inputs.shape[1]):
            latent = self.cell(inputs[:, step], latent * ~is_first[:, step + 1, None])  # an episode starts afresh
            latents.append(latent)
        states, wanted = th.stack(latents, 1), th.cat([images, batch["reward"][..., None]], 2)[:, 1:]
        return (self.decoder(states) - wanted).square().mean(dim=(1, 2)), states


def main() -> None:
    th.manual_seed(0)
    # This env resets on the step after an episode's end. So, as in Dreamer, the final image has a step of its own.
    envs = AtariVectorEnv(
        "pong", ENVS, stack_num=1, img_height=SIZE, img_width=SIZE, max_num_frames_per_episode=LONGEST_EPISODE
    )
    model = WorldModel(int(envs.single_action_space.n))
    optimizer, losses, crossings = th.optim.Adam(model.parameters(), 3e-3), [], 0
    example = {"image": envs.single_observation_space, "action": 0, "reward": np.float32(0), "is_last": False}
    replay = sb3buf.TrajectoryBuffer(
        example | {"latent": np.zeros(LATENT, np.float32)},
        ENVS,
        MAX_LENGTH,
        seed=0,
        end_fields="is_last",
        alpha=0.6,
        compression_method={"latent": "plain"},  # it is written often, and would not shrink
    )

    envs.action_space.seed(0)
    (image, _), reward, is_last = envs.reset(seed=0), np.zeros(ENVS), np.zeros(ENVS, bool)
    for step in range(STEPS):
        action, unknown = envs.action_space.sample(), np.zeros((ENVS, LATENT))
        replay.add_batch({"image": image, "action": action, "reward": reward, "is_last": is_last, "latent": unknown})
        image, reward, terminated, truncated, _ = envs.step(action)
        is_last = terminated | truncated

        if step >= WINDOW and step % 2:
            batch, info = replay.sample(BATCH_SIZE, 1 + WINDOW, cross_episodes=True, return_info=True, beta=0.4)
            tensors = {key: th.as_tensor(it) for key, it in batch.items()}
            errors, latents = model(tensors, th.as_tensor(info["is_first"]))
            loss = (th.as_tensor(info["weights"]) * errors).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            replay.update(info["indices"][:, 1:], {"latent": latents})
            replay.update_priorities(info["indices"], errors + 1e-6)

            losses.append(errors.mean().item())
            crossings += info["is_first"][:, 1:].sum()
            assert np.array_equal(info["is_first"][:, 1:], batch["is_last"][:, :-1])
    envs.close()

    refreshed = replay[:]["latent"].any(axis=-1).mean()
    print(replay.memory_report())
    print(f"The loss fell from {losses[0]:.4f} to {losses[-1]:.4f}, and {refreshed:.0%} of the steps have a latent.")
    assert losses[-1] < losses[0] / 10 and refreshed > 0.8 and crossings > 0
    assert np.mean(replay.priorities < losses[0]) > 0.5, (
        "most windows have been drawn, and have their error as priority"
    )


if __name__ == "__main__":
    main()
