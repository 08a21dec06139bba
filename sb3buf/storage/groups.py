"""Items whose channels differ in kind, such as a screen with its mask, kept in a store for each group of channels.

Each such *member* chooses its own pipeline, as a key of a Dict would, and decodes straight into its own planes. The
members for one way of dividing the channels are a *grouping*. A slot's item lies either whole in the store itself, or
in one grouping. Everywhere else, its reference is 0.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate, pairwise

import numpy as np

from sb3buf._kernels.jit import Bytes, Table
from sb3buf.codecs.contract import FormatError
from sb3buf.codecs.groups import Bounds, best_bounds, channels_in_words, likely_bounds
from sb3buf.codecs.layout import Layout, detect
from sb3buf.codecs.selection import TICK
from sb3buf.io.states import State
from sb3buf.storage._reading import Place
from sb3buf.storage.decoder import in_pieces
from sb3buf.storage.references import Items, Prepared
from sb3buf.storage.store import Store

_MOST_GROUPINGS = 4  # a batch may take a pass for each
_LONGEST_GAP = 512  # writes between reviews
_RAREST_TRIALS = 8192
_TRIAL_STEPS = 4
_SAMPLED_ENVS = 4
_MOST_BYTES_TO_MOVE = 64 << 20
_PIECE_BYTES = 4 << 20  # what is decoded before it is rearranged
_THREADED_BYTES = 1 << 20  # the output from which threads pay


class Grouping:
    """The members for some bounds. They are given planar items, in which each frame has only their own channels."""

    def __init__(self, layout: Layout, members: list[Store]) -> None:
        self.layout = layout
        self.members = members
        self.bounds = tuple(accumulate((member.item_shape[0] // layout.stack for member in members), initial=0))
        for member in members:
            member.writer.selector.layout = Layout(member.item_shape, "first", layout.stack, 0, layout.newest_first)

    def __str__(self) -> str:
        names = [channels_in_words(*group) for group in pairwise(self.bounds)]
        return "; ".join(f"{name}: {member.describe()}" for name, member in zip(names, self.members, strict=True))

    def write(self, columns: Sequence[Items], envs: Table) -> list[Prepared]:
        """Store the frames of each column's (envs, *item_shape) in turn. No slot refers to them yet."""
        shape = (len(envs), self.layout.stack, self.bounds[-1], -1)
        planes = [self.layout.to_planar(items).view(items.dtype).reshape(shape) for items in columns]
        no_ends = np.zeros(self.members[0].envs, np.int64)
        prepared = [Prepared(envs, no_ends, column == len(columns) - 1) for column in range(len(columns))]
        for member, (start, stop) in zip(self.members, pairwise(self.bounds), strict=True):
            groups = [frames[:, :, start:stop].reshape(-1, *member.item_shape) for frames in planes]
            for whole, part in zip(prepared, member.prepare(*groups, envs=envs), strict=True):
                whole.member_ends[member.index] = part.ends
        return prepared

    def decode(self, slots: Sequence[Table], column: int, place: Place) -> None:
        """Fill a place, as a store's own decoder does."""
        out, stride, item_bytes = place

        def decode_planes(slots: Sequence[Table], planes: Bytes, stride: int, alone: bool) -> None:
            offset = 0  # where a member's planes start in a frame
            for member in self.members:
                member.decoder.decode(slots, column, (planes[offset:], stride, item_bytes), alone)
                offset += member.item_bytes // self.layout.stack

        if self.layout.is_planar:
            decode_planes(slots, out, stride, alone=False)
            return

        # Any other layout is put together from the planes of all members, while those are still cached.
        *earlier_stages, last_stage = self.layout.undoing(self.members[0].dtype.itemsize)

        def decode_piece(piece: slice) -> None:
            planes = np.empty((len(slots), (piece.stop - piece.start) * item_bytes), np.uint8)
            decode_planes([wanted[piece] for wanted in slots], planes.ravel(), planes[0].size, alone=True)
            for number, data in enumerate(planes):
                for stage in earlier_stages:
                    stage.kernel(data.copy(), data, *stage.settings)
                start = number * stride + piece.start * item_bytes
                last_stage.kernel(data, out[start : start + data.size], *last_stage.settings)

        slot_bytes = len(slots) * item_bytes
        is_threaded = len(slots[0]) * slot_bytes >= _THREADED_BYTES
        in_pieces(decode_piece, len(slots[0]), math.ceil(_PIECE_BYTES / slot_bytes), is_threaded)


class GroupingStore(Store):
    """A store that, under ``auto``, divides its items among members where that pays."""

    active: Grouping | None = None  # the one that takes the next items
    _groupings: Sequence[Grouping] = ()
    _next_review = 0  # in writes
    _reviewed = ""  # how items were stored at the last review, in words
    _next_trial = 0  # a review that finds other pictures makes a trial, after which reviews pause
    _trial_gap = 2

    # Choosing the groups

    def _keep_house(self, coming: Sequence[Items]) -> None:
        writer = self.writer
        may_group = writer.selector.codec.name == "auto" and len(self.item_shape) > 2
        # A new pipeline is a sign of new scenes, so it brings a review forward.
        is_due = writer.writes >= self._next_review or self.describe() != self._reviewed
        if may_group and is_due and writer.writes >= self._next_trial:
            with suppress(MemoryError, FormatError, OSError):  # the write that was asked for may still succeed
                self._review(coming)

        if self.active:
            writer.next_housekeeping = (writer.writes // TICK + 1) * TICK
        else:
            super()._keep_house(coming)
        if self._next_review > writer.writes:
            writer.next_housekeeping = min(writer.next_housekeeping, self._next_review)
        if self.members:
            self._sweep_idle()

    def _sweep_idle(self) -> None:
        """Free what has been overwritten in the parts that take no new items, and let empty groupings go."""
        for part in self.parts:
            if part not in self.writing_parts:
                part.writer.stop()
                part.housekeeper.sweep()
        self._set_groupings(
            [each for each in self._groupings if each is self.active or each.members[0].streams.counts.any()]
        )

    def _review(self, coming: Sequence[Items]) -> None:
        writes = self.writer.writes
        holder = self.active or self.pipeline
        if not holder or len(self.housekeeper.recent_rows) < min(_TRIAL_STEPS, self.rows - 1):
            self._next_review = writes + 1  # it is new, or has just been cleared or loaded
            return
        self._next_review = writes + min(3 * writes, _LONGEST_GAP)
        self._reviewed = self.describe()
        layout = holder.layout
        sample = coming[-1][:: math.ceil(len(coming[-1]) / _SAMPLED_ENVS)]
        if not self.active and len(likely_bounds(layout.newest_planes(sample))) == 2:
            return  # one picture, as most items are

        self.budget.effort += 1
        history = self.housekeeper.history(coming, self._decode_parts)
        layout = detect(history, layout)
        liveliest = max(history[:, -_TRIAL_STEPS:], key=lambda steps: np.count_nonzero(steps != steps[0]))
        frames = layout.newest_planes(liveliest)
        likely = likely_bounds(frames)
        current: Bounds = (0, frames.shape[1])
        if self.active and self.active.layout == layout:
            if likely == self.active.bounds:
                return
            current = self.active.bounds
        self._trial_gap = min(4 * self._trial_gap, _RAREST_TRIALS)
        self._next_trial = writes + self._trial_gap
        selector = self.writer.selector
        may_overflow = any(part.writer.selector.new_tables_from for part in self.parts)
        self._regroup(
            layout, best_bounds(frames, likely, current, selector.narrow, may_overflow, not selector.on_device)
        )

    def _regroup(self, layout: Layout, bounds: Bounds) -> None:
        """Write the next items in these groups, and move the latest ones there."""
        chosen = None
        if len(bounds) > 2:
            known = {(grouping.layout, grouping.bounds): grouping for grouping in self._groupings}
            chosen = known.get((layout, bounds))
            if not chosen:
                if len(known) == _MOST_GROUPINGS:
                    return
                chosen = Grouping(layout, [self._new_member(layout, stop - start) for start, stop in pairwise(bounds)])
                self._set_groupings([*self._groupings, chosen])
        if chosen is self.active:
            return
        self.active = chosen
        self.device_decoder = None  # groups are decoded on the host
        if not chosen:
            self.housekeeper.recent_rows.clear()  # they are not here to learn from
            return

        self.budget.verify_frames()  # damage must not get fresh checksums
        count = max(_MOST_BYTES_TO_MOVE // (self.envs * self.item_bytes), _TRIAL_STEPS)
        envs = np.arange(self.envs)
        for row in list(dict.fromkeys(self.housekeeper.recent_rows))[-count:]:
            columns = self.read(*[row * self.envs + envs] * self.columns)
            written = self.written
            for column, prepared in enumerate(chosen.write(columns, envs)):
                self.commit(row, column, prepared)
            self.housekeeper.rewritten += self.written - written

    def _new_member(self, layout: Layout, channels: int) -> Store:
        dims = (self.rows, self.envs, self.columns)
        shape = (layout.stack * channels, *layout.frame_shape[-2:])
        selector = self.writer.selector
        member = Store(dims, shape, self.dtype, selector.codec, selector.narrow, self.budget)
        member.lock = self.lock
        member.housekeeper.set_directory(self.housekeeper.directory)
        if self.clearings:
            member.clear()  # which tells it that it is a rollout's
        return member

    def _set_groupings(self, groupings: list[Grouping]) -> None:
        members = [member for grouping in groupings for member in grouping.members]
        # One statement, against Ctrl-C.
        self._groupings, self.members = groupings, members

    # Reading

    def _decode_parts(self, slots: Sequence[Table], column: int, reuse: bool = False) -> list[Items]:
        """Whichever takes the new items gives the batch, with zeros for those of the others. Those are then put in."""
        columns = self.decoder.read(slots, column, reuse, self.active.decode if self.active else None)
        for holder in (None, *self._groupings):
            part = holder.members[0] if holder else self
            decode = holder.decode if holder else None
            if holder is self.active or not part.streams.counts.any():
                continue
            for number, wanted in enumerate(slots):
                is_held = part.index.by_slot[wanted, column + number] != 0
                [items] = self.decoder.read([wanted[is_held]], column + number, decode=decode)
                columns[number][is_held] = items
        return columns

    # Saving

    def state(self) -> State:
        with self.lock:
            groupings = []
            for grouping in self._groupings:
                members = [member.state() for member in grouping.members]
                groupings.append({**grouping.layout.state(), "active": grouping is self.active, "members": members})
            return {**super().state(), "groupings": groupings}

    def restore(self, state: State) -> None:
        super().restore(state)
        for stored in state.get("groupings", []):
            layout = Layout.from_state(stored, self.item_shape)
            grouping = Grouping(layout, [Store.from_state(member, self.budget) for member in stored["members"]])
            self._check(grouping)
            self._set_groupings([*self._groupings, grouping])
            if stored["active"]:
                self.active = grouping
        self.writer.writes = max(part.writer.writes for part in self.parts)

    def _check(self, grouping: Grouping) -> None:
        """Refuse stored members that do not make up the items, since kernels would write outside the batch."""
        layout = grouping.layout
        fits = len(grouping.members) > 1 and grouping.bounds[-1] == math.prod(layout.frame_shape[:-2])
        for member, (start, stop) in zip(grouping.members, pairwise(grouping.bounds), strict=True):
            shape = (layout.stack * (stop - start), *layout.frame_shape[-2:])
            fits &= (member.item_shape, member.dtype) == (shape, self.dtype)
            fits &= member.index.references.shape == self.index.references.shape
            fits &= np.array_equal(member.index.by_slot == 0, grouping.members[0].index.by_slot == 0)
            fits &= all(pipeline.layout == member.writer.selector.layout for pipeline in member.pipelines.values())
        if not fits:
            raise FormatError("the stored groups of channels do not make up the items")
