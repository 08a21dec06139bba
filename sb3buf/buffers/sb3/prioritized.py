"""A replay buffer that draws by priority. It is the plain buffer and a sum tree (``buffers/priorities.py``)."""

import itertools
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
import torch as th
from numpy.typing import ArrayLike
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import VecNormalize

from sb3buf.buffers.priorities import SumTree, as_priorities, exponent
from sb3buf.buffers.sb3.inner import Nest, Samples, uploader
from sb3buf.buffers.sb3.replay import CompressedDictReplayBuffer, CompressedReplayBuffer, Infos, checked_indices
from sb3buf.io.states import State, frozen
from sb3buf.storage.atomic import atomically, between_calls
from sb3buf.storage.inputs import as_numbers

DEFAULT_ALPHA = 0.6
_REMEMBERED = 256  # batches that can await their update at one time, and still be known by their indices' values
# The clock gives the *stamps* that order writes and draws. All buffers share it, so one that was loaded since a draw
# counts as written since.
_CLOCK = itertools.count()


class _DrawnIndices(np.ndarray):
    """A batch's indices, which know when they were drawn. So does any part or copy of them."""

    stamp: int | None

    def __array_finalize__(self, source: np.ndarray | None) -> None:
        self.stamp = getattr(source, "stamp", None)

    def __array_wrap__(self, result: np.ndarray, *_: object) -> Any:
        """What is computed from the indices is a plain array or a number."""
        return np.asarray(result)[()]

    def __repr__(self) -> str:
        return repr(np.asarray(self))


class PrioritizedSamples(NamedTuple):
    """SB3's fields, then the ``indices`` for ``update_priorities``, and ``weights`` shaped like the rewards."""

    observations: Nest
    actions: th.Tensor
    next_observations: Nest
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

    It takes all the arguments of :class:`CompressedReplayBuffer`, with those of docs/arguments.md, and:

    :param alpha: how much priorities count. With 0, draws are uniform.
    """

    _kind = "CompressedPrioritizedReplayBuffer"
    model_settings = "gamma", "n_steps", "alpha"

    _tree: SumTree  # over the indices that ``gather`` takes
    _tree_shape: tuple[int, int] = 0, 1  # the rows and envs that those indices number
    _written: np.ndarray  # for each row, the stamp of its latest write
    _changed: int  # the stamp of the latest change to which transitions are held
    _awaited: dict[int, int]  # the stamps of the latest batches that have had no update, by the hash of their indices

    # By these two, a model notices that its train ignores priorities.
    batches_drawn: int = 0
    was_prioritized: bool = False  # whether any priority has been given

    def __init__(self, *args: Any, alpha: float = DEFAULT_ALPHA, **kwargs: Any) -> None:
        # A parent's constructor may add steps, which needs a tree.
        self._tree = SumTree(1, alpha)
        self._awaited = {}
        super().__init__(*args, **kwargs)
        self._follow_tree()

    @property
    def alpha(self) -> float:
        """How much priorities count. Assigning to it builds the tree again, from the same priorities."""
        return self._tree.alpha

    @alpha.setter
    def alpha(self, alpha: float) -> None:
        with self._fields.lock:
            if exponent(alpha, "alpha") != self.alpha:
                self._build_tree(self._follow_tree().state() | {"alpha": alpha}, self._held())
        self.announce("alpha")

    @property
    def priorities(self) -> np.ndarray:
        """A read-only copy of the priority of each transition that is held, by index."""
        with self._fields.lock:
            return frozen(self._follow_tree().state()["priorities"])

    def add(
        self,
        obs: Nest,
        next_obs: Nest,
        action: np.ndarray,
        reward: np.ndarray,
        done: np.ndarray,
        infos: Infos,
        *,
        priority: ArrayLike | None = None,
    ) -> None:
        """Add one transition of every env, or raise and change nothing.

        :param priority: a number, or one for each env. By default, the largest priority so far.
        """
        with self._fields.lock:
            tree = self._follow_tree()
            row = self.pos
            start = row * self.n_envs
            stop = start + self.n_envs
            overwrites = start < tree.held
            priorities = None
            if priority is not None:
                given = as_numbers(priority, "priority")
                if given.ndim == 0:
                    given = given.repeat(self.n_envs)
                priorities = as_priorities(given, (self.n_envs,), "env")
                tree.check(np.arange(start, stop), priorities)
                self.was_prioritized = True

            # The transition and its priority are written both or neither, wherever Ctrl-C strikes.
            add_transition = super().add
            earlier_commits = self._commits

            def prioritize() -> None:
                self._changed = next(_CLOCK)
                self._written[row] = self._changed
                tree = self._follow_tree()  # which gives the largest priority to a row that was not held
                if overwrites or priorities is not None:
                    tree.renew(start, stop, priorities)

            def add_and_prioritize() -> None:
                add_transition(obs, next_obs, action, reward, done, infos)
                prioritize()

            def mend() -> None:
                if self._commits != earlier_commits:
                    prioritize()

            atomically(add_and_prioritize, mend=mend)

    def sample(
        self, batch_size: int, env: VecNormalize | None = None, *, beta: float = 0.4, return_stamp: bool = False
    ) -> Samples:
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
            transitions = self._gather(self._slots_of(indices), env)

            # Remember when these indices were drawn.
            drawn = indices.view(_DrawnIndices)
            drawn.stamp = next(_CLOCK)
            self._awaited[hash(indices.tobytes())] = drawn.stamp
            if len(self._awaited) > _REMEMBERED:
                oldest = next(iter(self._awaited))
                del self._awaited[oldest]
            self.batches_drawn += 1
        batch = PrioritizedSamples._make((*self._scaled_batch(transitions), drawn, uploader(self.device)(weights)))
        if return_stamp:
            return batch, drawn.stamp
        return batch

    def update_priorities(self, indices: ArrayLike, priorities: ArrayLike, *, stamp: int | None = None) -> None:
        """Give each index its priority, or raise and change nothing. Both are arrays, tensors or lists.

        A priority must be finite and not negative. A transition with priority 0 is not drawn, unless ``alpha`` is 0.

        Given a batch's indices, it skips the transitions that have been overwritten or reset since the draw.

        :param stamp: when the indices were drawn, if they are no longer the batch's own.
        """
        values = as_numbers(priorities, "priorities")
        if stamp is None:
            stamp = getattr(indices, "stamp", None)
        elif isinstance(stamp, bool) or not isinstance(stamp, Integral):
            raise ValueError(f"stamp must be what sample(..., return_stamp=True) gave, not {stamp!r:.40}")
        with self._fields.lock:
            tree = self._follow_tree()
            indices = checked_indices(indices, len(tree.priorities))
            values = as_priorities(values, indices.shape, "index")
            key = hash(indices.tobytes())  # the same for a tensor or a list of them
            awaited_stamp = self._awaited.get(key)
            if stamp is None:
                stamp = awaited_stamp

            if stamp is None:  # these are no batch's indices, so they mean the transitions that are there now
                checked_indices(indices, tree.held)
            elif stamp != awaited_stamp or stamp < self._changed:  # some may have been overwritten since the draw
                tree.check(indices, values)  # a bad priority is refused, whether or not it comes too late
                still_there = (indices < tree.held) & (self._written[indices // self.n_envs] < stamp)
                indices = indices[still_there]
                values = values[still_there]
            tree.update(indices, values)
            self._awaited.pop(key, None)
            self.was_prioritized = True

    def copy_rows(self, source: ReplayBuffer, rows: np.ndarray) -> None:
        super().copy_rows(source, rows)
        if isinstance(source, CompressedPrioritizedReplayBuffer):
            state = source._follow_tree().state()  # noqa: SLF001  (another buffer of this class)
            by_row = state["priorities"].reshape(-1, self.n_envs)
            state["priorities"] = by_row[rows[: self.size()]].ravel()
            state["alpha"] = self.alpha
            self._build_tree(state, self._held())

    def _follow_tree(self) -> SumTree:
        """The tree, holding the transitions that SB3's attributes say are there, for those may have been edited."""
        if self._tree_shape != (len(self.rewards), self.n_envs):
            # Keep the priorities of the rows and envs that remain, and give any new env the largest.
            state = self._tree.state()
            _, earlier_envs = self._tree_shape
            kept = state["priorities"].reshape(-1, earlier_envs)[: len(self.rewards), : self.n_envs]
            priorities = np.full((len(kept), self.n_envs), self._tree.largest)
            priorities[:, :earlier_envs] = kept
            self._build_tree(state | {"priorities": priorities.ravel()}, priorities.size)
        held = self._held()
        if not held:  # as after a reset
            self._tree.largest = 1.0
        if held != self._tree.held:
            self._changed = next(_CLOCK)
            self._tree.hold(held)
        return self._tree

    def _build_tree(self, state: State, held: int) -> None:
        """Make a tree from a state, for the buffer's present rows and envs."""
        rows = len(self.rewards)
        shape = rows, self.n_envs
        if shape != self._tree_shape:  # an earlier draw's indices may now mean other transitions
            self._changed = next(_CLOCK)
            self._written = np.full(rows, self._changed)
        # One statement on purpose, so that Ctrl-C cannot part the two.
        self._tree, self._tree_shape = SumTree.from_state(state, rows * self.n_envs, held), shape

    @between_calls
    def _state(self) -> State:
        with self._fields.lock:
            return super()._state() | self._follow_tree().state()

    def _restore(self, state: State) -> None:
        super()._restore(state)
        self._awaited = {}
        self._build_tree(state, self._held())


class CompressedPrioritizedDictReplayBuffer(CompressedPrioritizedReplayBuffer, CompressedDictReplayBuffer):
    """What :class:`CompressedPrioritizedReplayBuffer` becomes for a Dict space."""

    _kind = "CompressedPrioritizedDictReplayBuffer"


CompressedPrioritizedReplayBuffer._dict_class = CompressedPrioritizedDictReplayBuffer  # noqa: SLF001
