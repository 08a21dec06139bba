"""Logging a buffer's memory."""

from stable_baselines3.common.callbacks import BaseCallback

from sb3buf.buffers.sb3.common import CompressedBuffer


class MemoryCallback(BaseCallback):
    """Logs ``buffer/stored_bytes`` and ``buffer/ratio`` through SB3's logger, after each rollout.

    Use it as ``model.learn(steps, callback=MemoryCallback())``. The model's buffer must be a compressed one.
    """

    def _init_callback(self) -> None:
        self._buffer()

    def _on_step(self) -> bool:
        # Off-policy algorithms write their logs in mid-rollout, when an episode ends.
        if "replay_buffer" in self.locals and self.locals["dones"].any():
            self._on_rollout_end()
        return True

    def _on_rollout_end(self) -> None:
        report = self._buffer().memory_report()
        self.logger.record("buffer/stored_bytes", report.stored)
        self.logger.record("buffer/ratio", report.ratio)

    def _buffer(self) -> CompressedBuffer:
        buffer = getattr(self.model, "rollout_buffer", None) or getattr(self.model, "replay_buffer", None)
        if not isinstance(buffer, CompressedBuffer):
            raise TypeError(
                f"MemoryCallback needs a compressed buffer, not a {type(buffer).__name__}: call compress(model)"
            )
        return buffer
