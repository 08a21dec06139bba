"""A replay buffer that draws by priority."""

import itertools
from collections.abc import Callable, Mapping
from functools import partial
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecNormalize

from sb3buf.buffers.decode_on import DecodeOn
from sb3buf.buffers.priorities import SumTree, exponent
from sb3buf.buffers.sb3.delivery import uploader
from sb3buf.buffers.sb3.replay import DEFAULT_GAMMA, CompressedDictReplayBuffer, CompressedReplayBuffer
from sb3buf.buffers.sb3.settings import tell_model
from sb3buf.codecs.casting import cast
from sb3buf.codecs.options import Dtypes, Method
from sb3buf.storage.atomic import between_calls, finish
from sb3buf.storage.budget import Directory
from sb3buf.storage.fields import Fields
from sb3buf.storage.inputs import as_numbers

DEFAULT_ALPHA = 0.6
_REMEMBERED = 256  # batches that can await their update at one time, and still be known by their indices' values
# Orders writes and draws. All buffers share it, so one that was loaded since a draw counts as written since.
_CLOCK = itertools.count()


class _DrawnIndices(np.ndarray):
    """A batch's indices, which know when they were drawn. So does any part or copy of them."""

    stamp: int | None

    def __array_finalize__(self, source: np.ndarray | None) -> None:
        self.stamp = getattr(source, "stamp", None)

    def __array_wrap__(self, result: np.ndarray, *_: Any) -> Any:
        """What is computed from the indices is a plain array or a number."""
        return np.asarray(result)[()]

    def __repr__(self) -> str:
        return repr(np.asarray(self))


class PrioritizedSamples(NamedTuple):
    """SB3's fields, then the ``indices`` for ``update_priorities``, and ``weights`` shaped like the rewards."""

    observations: Any
    actions: th.Tensor
    next_observations: Any
    dones: th.Tensor
    rewards: th.Tensor
    discounts: th.Tensor | None
    indices: np.ndarray
    weights: th.Tensor


class CompressedPrioritizedReplayBuffer(CompressedReplayBuffer):
    """A :class:`CompressedReplayBuffer` that draws each transition in proportion to ``priority ** alpha``.

    Unless ``add`` is given one, a new transition gets the largest priority so far, which starts at 1. SB3's own
    algorithms neither weigh their loss nor update priorities, so they refuse it. Use :class:`PrioritizedDQN` or a loop
    of your own.

    :param alpha: how much priorities count. With 0, draws are uniform.
    """

    _kind = "CompressedPrioritizedReplayBuffer"
    _own_attributes = (
        *CompressedReplayBuffer._own_attributes,
        *("_tree", "_tree_shape", "_written", "_awaited", "_draws", "_is_ranked"),
    )
    _model_settings = (*CompressedReplayBuffer._model_settings, "alpha")

    _tree: SumTree  # over the indices that ``gather`` takes
    _tree_shape: tuple[int, int]  # the rows and envs that those indices number
    _written: np.ndarray  # for each row, when it was last written
    _awaited: dict[int, int]  # the stamps of the latest batches that have had no update, by the hash of their indices
    _draws = 0  # batches that have been drawn
    _is_ranked = False  # whether it has been given any priority

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: th.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        alpha: float = DEFAULT_ALPHA,
        n_steps: int = 1,
        gamma: float = DEFAULT_GAMMA,
        normalize_images: bool = False,
        output_dtype: Literal["raw", "float"] = "raw",
        compression_method: Method = "auto",
        compression_kwargs: Mapping[str, Any] | None = None,
        decompression_kwargs: Mapping[str, Any] | None = None,
        dtypes: Dtypes = None,
        auto_slice: bool = False,
        max_bytes: int | None = None,
        decode_on: DecodeOn = "cpu",
        directory: Directory = None,
    ) -> None:
        super().__init__(
            buffer_size, observation_space, action_space, device, n_envs, optimize_memory_usage,
            handle_timeout_termination, n_steps=n_steps, gamma=gamma, normalize_images=normalize_images,
            output_dtype=output_dtype, compression_method=compression_method, compression_kwargs=compression_kwargs,
            decompression_kwargs=decompression_kwargs, dtypes=dtypes, auto_slice=auto_slice, max_bytes=max_bytes,
            decode_on=decode_on, directory=directory,
        )  # fmt: skip
        self.alpha = alpha

    def _set_up(self, fields: Fields, *settings: Any, **parents: Any) -> None:
        self._tree, self._tree_shape = SumTree(fields.rows * fields.envs, DEFAULT_ALPHA), (fields.rows, fields.envs)
        self._written = np.full(fields.rows, next(_CLOCK))
        self._awaited = {}
        super()._set_up(fields, *settings, **parents)

    @property
    def alpha(self) -> float:
        """How much priorities count. Assigning to it builds the tree again, from the same priorities."""
        return self._tree.alpha

    @alpha.setter
    def alpha(self, alpha: float) -> None:
        with self._fields.lock:
            if exponent(alpha, "alpha") != self.alpha:
                self._take_priorities(self._follow_tree().state() | {"alpha": alpha})
        tell_model(self, "alpha")

    @property
    def priorities(self) -> np.ndarray:
        """A read-only copy of the priority of each transition that is held, by index."""
        with self._fields.lock:
            priorities = self._follow_tree().state()["priorities"]
        priorities.flags.writeable = False
        return priorities

    def add(
        self, obs: Any, next_obs: Any, action: np.ndarray, reward: np.ndarray, done: np.ndarray, infos: list[Any],
        *, priority: Any = None,
    ) -> None:  # fmt: skip
        """Add one transition of every env, or raise and change nothing.

        :param priority: a number, or one for each env. By default, the largest priority so far.
        """
        with self._fields.lock:
            tree, row = self._follow_tree(), self.pos
            held, first = tree.held, row * self.n_envs
            if priority is not None:
                given = as_numbers(priority, "priority")
                priority = _real_numbers(given if given.ndim else given.repeat(self.n_envs), self.n_envs, "env")
                tree.check(np.arange(first, first + self.n_envs), priority)
                self._is_ranked = True
            add = partial(super().add, obs, next_obs, action, reward, done, infos)
            self._follow_up(add, partial(self._rank_new, row, held, priority))

    def _follow_up(self, change: Callable[[], None], rank: Callable[[], None]) -> None:
        """Make a change of the plain buffer, and then that of the priorities: both, or neither."""
        commits = self._commits

        def change_and_rank() -> None:
            change()
            rank()

        def mend() -> None:
            if self._commits != commits:  # the plain buffer's change has taken effect
                rank()

        finish(change_and_rank, mend=mend)

    def _rank_new(self, row: int, held: int, priorities: np.ndarray | None) -> None:
        tree, first = self._follow_tree(), row * self.n_envs
        self._written[row] = next(_CLOCK)
        if first < held or priorities is not None:
            tree.renew(first, first + self.n_envs, priorities)

    def sample(
        self, batch_size: int, env: VecNormalize | None = None, *, beta: float = 0.4, return_stamp: bool = False
    ) -> Any:
        """Draw by priority, independently and with replacement, from NumPy's global generator.

        The batch has SB3's fields, then ``indices`` for :meth:`update_priorities`, and ``weights`` for the loss.

        :param beta: how far the weights undo the bias of priorities, from 0 for not at all to 1 for wholly. They are
            divided by the largest weight in the buffer.
        :param return_stamp: give ``(batch, stamp)``. That is for indices that you merge or compute anew, from which
            :meth:`update_priorities` cannot tell when they were drawn.
        """
        if env is not None and isinstance(env, Real):
            raise TypeError(f"the second argument is SB3's env; to give beta, write sample({batch_size}, beta={env})")
        beta = exponent(beta, "beta")
        with self._fields.lock:
            tree = self._follow_tree()
            if not tree.held:
                raise ValueError("cannot sample from an empty replay buffer")
            indices = tree.draw(np.random.random(batch_size))
            weights = tree.weights(indices, beta).astype(np.float32)[:, None]
            batch, stamp = self._gather_indices(indices, env), next(_CLOCK)
            self._awaited[hash(indices.tobytes())] = stamp
            if len(self._awaited) > _REMEMBERED:
                del self._awaited[next(iter(self._awaited))]
            self._draws += 1
        drawn = indices.view(_DrawnIndices)
        drawn.stamp = stamp
        batch = PrioritizedSamples._make((*self._finished(batch), drawn, uploader(self.device)(weights)))
        return (batch, stamp) if return_stamp else batch

    def update_priorities(self, indices: Any, priorities: Any, *, stamp: int | None = None) -> None:
        """Give each index its priority, or raise and change nothing. Both are arrays, tensors or lists.

        A priority must be finite and not negative. A transition with priority 0 is not drawn, unless ``alpha`` is 0.

        Given a batch's indices, it skips the transitions that have been overwritten or reset since the draw.

        :param stamp: when the indices were drawn, if they are no longer the batch's own.
        """
        values = as_numbers(priorities, "priorities")
        if stamp is not None and (isinstance(stamp, bool) or not isinstance(stamp, Integral)):
            raise ValueError(f"stamp must be what sample(..., return_stamp=True) gave, not {stamp!r:.40}")
        if stamp is None and isinstance(indices, _DrawnIndices):
            stamp = indices.stamp
        with self._fields.lock:
            tree = self._follow_tree()
            indices = as_numbers(indices, "indices")
            key = hash(cast(indices, np.dtype(np.int64)).tobytes())  # the same for a tensor or a list of them
            if stamp is None:
                stamp = self._awaited.get(key)
            indices = self._checked_indices(indices, tree.held if stamp is None else len(tree.priorities))
            values = _real_numbers(values, len(indices), "index")
            if stamp is not None:
                still_there = (indices < tree.held) & (self._written[indices // self.n_envs] < stamp)
                if not still_there.all():
                    tree.check(indices, values)  # a bad priority is refused, whether or not it comes too late
                    indices = indices[still_there]
                    values = values[still_there]
            tree.update(indices, values)
            self._awaited.pop(key, None)
            self._is_ranked = True

    def reset(self) -> None:
        with self._fields.lock:
            self._follow_up(super().reset, self._forget_largest)

    def _forget_largest(self) -> None:
        self._follow_tree().largest = 1.0

    def _follow_tree(self) -> SumTree:
        """The tree, holding the transitions that SB3's attributes say are there, for those may have been edited."""
        if (shape := (len(self.rewards), self.n_envs)) != self._tree_shape:
            state = self._tree.state()
            kept = state["priorities"].reshape(-1, self._tree_shape[1])[: shape[0], : shape[1]]
            priorities = np.pad(kept, [(0, 0), (0, shape[1] - kept.shape[1])], constant_values=self._tree.largest)
            state["priorities"] = priorities.ravel()
            self._written = np.full(shape[0], next(_CLOCK))  # an earlier draw's indices may now mean other places
            self._tree, self._tree_shape = SumTree.from_state(state, shape[0] * shape[1], priorities.size), shape
        self._tree.hold(self._held())
        return self._tree

    def _take_priorities(self, state: dict[str, Any]) -> None:
        shape = len(self.rewards), self.n_envs
        if shape != self._tree_shape:
            self._written = np.full(shape[0], next(_CLOCK))
        self._tree, self._tree_shape = SumTree.from_state(state, shape[0] * shape[1], self._held()), shape

    @between_calls
    def _state(self) -> dict[str, Any]:
        with self._fields.lock:
            return super()._state() | self._follow_tree().state()

    def _restore(self, state: dict[str, Any], **parents: Any) -> None:
        super()._restore(state, **parents)
        self._take_priorities(state)


class CompressedPrioritizedDictReplayBuffer(CompressedPrioritizedReplayBuffer, CompressedDictReplayBuffer):
    """What :class:`CompressedPrioritizedReplayBuffer` becomes for a Dict space."""

    _kind = "CompressedPrioritizedDictReplayBuffer"


CompressedPrioritizedReplayBuffer._dict_class = CompressedPrioritizedDictReplayBuffer


def _real_numbers(values: np.ndarray, count: int, each: str) -> np.ndarray:
    if values.shape not in ((count,), (count, 1)) or values.dtype.kind == "c":
        raise ValueError(
            f"priorities must be {count} real numbers, one for each {each}, not {values.dtype} of shape {values.shape}"
        )
    return values.astype(np.float64).reshape(-1)
