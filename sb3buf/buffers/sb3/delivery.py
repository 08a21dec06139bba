"""How a batch becomes tensors on its buffer's device. No other part of an SB3 buffer knows of devices.

On the CPU, a tensor takes over the decoded array, and any other device gets it by SB3's own copy. With
``decode_on="gpu"`` observations are decoded on the device, unless some code needs them on the host: a subclass's hooks,
``VecNormalize``, or HER's relabelling.
"""

from collections.abc import Callable, Collection
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch as th
from stable_baselines3.common.vec_env import VecNormalize
from stable_baselines3.her import HerReplayBuffer

from sb3buf.buffers.sb3._torch_threads import torch_threads
from sb3buf.gpu import batches
from sb3buf.storage.ahead import Guess
from sb3buf.storage.array import CompressedArray, is_env_after_env
from sb3buf.storage.fields import Fields
from sb3buf.storage.indexing import in_bounds
from sb3buf.storage.pool import is_decoded

if TYPE_CHECKING:
    from sb3buf.buffers.sb3.inner import InnerBuffer

_CPU = th.device("cpu")
_GOALS = "achieved_goal", "desired_goal"


def uploader(device: th.device | str) -> Callable[[np.ndarray], th.Tensor]:
    """How to make a tensor of an array that nothing else will use."""
    if device == _CPU:
        return th.from_numpy
    return lambda array: th.from_numpy(array).to(device)


def quick_tensor(array: Any, device: th.device | str, copy: bool, spare: bool) -> th.Tensor | None:
    """What SB3's ``to_torch`` gives, where there is a quicker way to it.

    :param spare: nothing else will use the array.
    """
    if isinstance(array, CompressedArray):
        return uploader(device)(np.array(array))
    if not isinstance(array, np.ndarray):
        return None
    if spare and is_decoded(array):
        return uploader(device)(array)
    if copy and array.ndim == 1 and device == _CPU:
        return th.from_numpy(array.copy())
    if copy and array.ndim == 2 and array.flags.carray and device == _CPU:
        return th.from_numpy(array).clone()  # a matrix keeps torch's alignment for BLAS
    return None


def replay_batch(
    buffer: "InnerBuffer", slots: tuple[np.ndarray, np.ndarray], numbers: list[np.ndarray], env: VecNormalize | None
) -> tuple[Any, Any, list[th.Tensor]]:
    """Tensors of ``obs`` and of ``next_obs``, each at its own slots, and of some spare arrays. Hold the lock."""
    if _decodes_on_device(buffer, env):
        return _replay_batch_on_device(buffer, slots, numbers, env)
    if buffer._fields.all_plain:  # even asking torch for its threads shows in so quick a batch
        obs, next_obs = map(buffer._unkeyed, buffer._fields.gather(*slots))
    else:
        with torch_threads:
            obs, next_obs = map(buffer._unkeyed, buffer._fields.gather(*slots))
    if env is None and not buffer._has_own_hooks():
        convert = uploader(buffer.device)
    else:
        obs, next_obs, convert = buffer._normalize_obs(obs, env), buffer._normalize_obs(next_obs, env), buffer.to_torch
    tensors = list(map(convert, numbers))
    if buffer._takes_dict:
        obs, next_obs = ({key: convert(array) for key, array in each.items()} for each in (obs, next_obs))
        return obs, next_obs, tensors
    return convert(obs), convert(next_obs), tensors


def _replay_batch_on_device(
    buffer: "InnerBuffer", slots: tuple[np.ndarray, np.ndarray], numbers: list[np.ndarray], env: VecNormalize | None
) -> tuple[Any, Any, list[th.Tensor]]:
    """Keys that are normalised on the host go up with the numbers, in one transfer."""
    fields, on_host, arrays = buffer._fields, _normalised_keys(buffer, env), list(numbers)
    for row in fields.gather(*slots, keys=on_host) if on_host else ():
        arrays += buffer._as_dict(buffer._normalize_obs(buffer._unkeyed(row), env)).values()
    others = [key for key in fields.items if key not in on_host]
    rows, tensors = batches.gather(fields, slots, th.device(buffer.device), arrays, others)
    normalised = iter(tensors[len(numbers) :])
    obs, next_obs = ({key: next(normalised) if key in on_host else row[key] for key in fields.items} for row in rows)
    return buffer._unkeyed(obs), buffer._unkeyed(next_obs), tensors[: len(numbers)]


def rollout_batch(buffer: "InnerBuffer", sample: Callable[[], Any], indices: Any) -> Any:
    """What SB3's ``sample`` gives for these indices into the flattened arrays. Hold the lock."""
    if not _decodes_on_device(buffer, None) or type(indices) is not np.ndarray or indices.dtype.kind != "i":
        return _without_copies(buffer, sample)
    fields, keys = buffer._fields, _flattened_keys(buffer)
    batch = _hiding(buffer, keys, (fields.rows * fields.envs,), sample)
    (decoded,), _ = batches.gather(fields, [_slots(fields, indices)], th.device(buffer.device), keys=keys)
    decoded = {key: _padded(buffer, it.reshape(indices.shape + it.shape[1:])) for key, it in decoded.items()}
    return batch._replace(observations=buffer._unkeyed(buffer._as_dict(batch.observations) | decoded))


def next_rollout_read(buffer: "InnerBuffer", indices: Any) -> Guess | None:
    """What the minibatch after these indices will decode on the host. SB3 cuts each from one shuffled array."""
    fields, order = buffer._fields, getattr(indices, "base", None)
    if type(order) is not np.ndarray or order.dtype != np.int64 or not order.strides == indices.strides == (8,):
        return None
    end = (indices.ctypes.data - order.ctypes.data) // 8 + len(indices)
    following = order[end : end + len(indices)]
    if batches.decodes_there(fields, buffer.device) or not len(following) or len(order) != fields.rows * fields.envs:
        return None
    return Guess([fields.stores[key] for key in _flattened_keys(buffer)], _slots(fields, following))


def _flattened_keys(buffer: "InnerBuffer") -> list[Any]:
    keyed = buffer._as_dict(buffer.observations)
    return [key for key, store in buffer._fields.stores.items() if is_env_after_env(keyed.get(key), store)]


def _slots(fields: Fields, flat_indices: np.ndarray) -> np.ndarray:
    envs, rows = np.divmod(in_bounds(flat_indices.reshape(-1), fields.rows * fields.envs, 0), fields.rows)
    return rows * fields.envs + envs


def her_batch(
    buffer: "InnerBuffer", sample: Callable[..., Any], rows: np.ndarray, envs: np.ndarray, env: VecNormalize | None
) -> Any:
    """What one of SB3's two methods gives for these rows and envs. Hold the lock."""
    # A subclass's own way of choosing goals might read any key.
    own_goals = getattr(type(buffer), "_sample_goals", None) is not HerReplayBuffer._sample_goals
    if own_goals or not _decodes_on_device(buffer, env):
        return _without_copies(buffer, partial(sample, rows, envs, env))
    fields, on_host = buffer._follow(), (*_GOALS, *_normalised_keys(buffer, env))
    keys, slots = [key for key in fields.stores if key not in on_host], rows * fields.envs + envs
    batch = _hiding(buffer, keys, (fields.rows, fields.envs), partial(sample, rows, envs, env))
    (obs, next_obs), _ = batches.gather(fields, (slots, slots), th.device(buffer.device), keys=keys)
    batch.observations.update(obs)
    batch.next_observations.update(next_obs)
    return batch


def _decodes_on_device(buffer: "InnerBuffer", env: VecNormalize | None) -> bool:
    """Whether observations are decoded on the device, apart from :func:`_normalised_keys`."""
    if not batches.decodes_there(buffer._fields, buffer.device):
        return False
    return (env is None or type(env) is VecNormalize) and not buffer._has_own_hooks()


def _normalised_keys(buffer: "InnerBuffer", env: VecNormalize | None) -> list[Any]:
    if env is None or not env.norm_obs:
        return []
    return [key for key in buffer._fields.items if env.norm_obs_keys is None or key in env.norm_obs_keys]


def _without_copies(buffer: "InnerBuffer", sample: Callable[[], Any]) -> Any:
    """Call SB3's code for a batch. It drops each array that it hands to ``to_torch``, so none needs copying."""
    try:  # as _meanwhile would, which is too slow for every small batch
        buffer._copying = False
        with torch_threads:
            batch = sample()
        buffer._copying = True
    except BaseException:
        buffer._copying = True
        raise
    return batch


def _hiding(buffer: "InnerBuffer", keys: Collection[Any], slots: tuple[int, ...], sample: Callable[[], Any]) -> Any:
    """The same, while some keys have arrays of (*slots, 0), so that SB3's code decodes none of those."""

    def hidden(name: str, stand_in: Any) -> Any:
        nest = buffer._as_dict(getattr(buffer, name))
        return buffer._unkeyed({key: stand_in if key in keys else it for key, it in nest.items()})

    arrays = {name: hidden(name, np.zeros((*slots, 0), np.uint8)) for name in buffer._columns}
    return buffer._meanwhile({**arrays, "obs_shape": hidden("obs_shape", (0,)), "_copying": False}, sample)


def _padded(buffer: "InnerBuffer", observations: th.Tensor) -> th.Tensor:
    """A recurrent buffer pads each sequence of a batch to the length of the longest."""
    if not hasattr(buffer, "seq_start_indices"):
        return observations
    sequences = observations.tensor_split(buffer.seq_start_indices[1:].tolist())
    return th.nn.utils.rnn.pad_sequence(list(sequences), batch_first=True).flatten(0, 1)
