"""The buffers and models for Stable-Baselines3 (SB3), which is first imported here.

Each buffer has two layers over SB3's own class. The *outer* one takes our arguments, scales images and saves. The
*inner* one keeps the observations in compressed *fields* (``storage/fields.py``). Both lie in the buffer's module.

Buffers
    - ``replay.py``, ``rollout.py``: the two main kinds. Start with ``InnerReplay``.
    - ``prioritized.py``, ``her.py``, ``contrib.py``: their variants. ``infos.py`` stores the infos of HER.
    - ``inner.py``, ``common.py``: what all inner layers share, and what all outer layers share.
    - ``_torch_threads.py``: lends torch's threads to the decoders.

Models
    - ``algorithms.py``: ``compressed``, ``compress`` and ``MemoryCallback``.
    - ``models.py``: what a model does for its buffer. ``dqn.py`` adds priorities to that.
    - ``conversion.py``: makes the compressed buffer that takes another buffer's place.
    - ``checkpoints.py``: a model's files.

Recordings
    - ``recorder.py`` records a ``VecEnv``, and ``filling.py`` fills a replay buffer from a recording.
    - ``bulk.py`` adds many of those steps at a time.

Three calls to follow
    - A replay buffer's ``add`` is ``InnerReplay.add``. That checks the step, has the fields ``prepare`` its frames,
      and writes it in ``InnerReplay._commit``.
    - ``CompressedReplayBuffer.sample`` lets SB3 draw the rows. SB3 calls ``InnerReplay._get_samples``, which draws the
      envs, and ``InnerReplay._gather`` decodes the batch and makes its tensors.
    - Even a stock ``DQN`` becomes a ``ReplayModel`` as it builds one of our buffers, in ``CompressedBuffer.__new__``.
      Its ``save_replay_buffer`` calls ``checkpoints.save_buffer``. That takes the state which
      ``CompressedReplayBuffer._state`` lists, and hands it to ``storage.saving.write_state``. A model that was only
      assigned the buffer keeps SB3's method, which pickles the same state through ``Stateful.__getstate__``.
"""

from sb3buf.buffers.sb3.algorithms import adopt
from sb3buf.buffers.sb3.common import BUILDER_HOOKS

# A model that is given one of our buffer classes becomes a compressed model. Buffers import nothing of models, so the
# two are joined here.
BUILDER_HOOKS.append(adopt)
