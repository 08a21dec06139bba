"""One run: a buffer and its limits drawn from a seed, a list of calls, and the judgement of each."""

import tempfile
import warnings
from collections import Counter
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
from disk_support import WINDOWS
from oracle import assert_same, is_same

import sb3buf
from sb3buf.codecs import registry
from sb3buf.storage import field
from simulation import events, faults, limits
from simulation.arrays import Array
from simulation.faults import Fault
from simulation.own_codec import Album
from simulation.replays import Her, NStep, Prioritized, Replay
from simulation.rollouts import Rollout
from simulation.subject import clone
from simulation.trajectories import Trajectories

KINDS = [Array, Trajectories, Replay, NStep, Prioritized, Her, Rollout]
CODECS = [*sb3buf.codecs.names(), "album", "plain"]
FAULTS = {"interrupt": 10, "thread": 4, "memory": 1, "limit": 1, "max_bytes": 1, "full disk": 2}  # with their weights
OPPORTUNITIES = {"interrupt": 800, "max_bytes": 600, "memory": 8, "limit": 8}  # a little more than most calls offer
DISK_FAULTS = "failed write", "short write", "full disk"
REFUSALS = ValueError, IndexError, RuntimeError, FloatingPointError
REFUSED = "refused"


class Call(NamedTuple):
    name: str  # a subject's method, or "play" for a run of adds
    seed: int
    fault: Fault | None = None


def plan(seed):
    """The calls of a run. It leaves some kinds of call and of fault out, so that the others meet more often."""
    random, kind = np.random.default_rng([seed, 1]), KINDS[seed % len(KINDS)]

    def some(weights, always):
        return [name for name, it in weights.items() if name in always or random.random() < 0.6 for _ in range(it)]

    names = some({"play": 4, **kind.CALLS}, ("play", "add", *["reset"] * (kind is Rollout)))
    fault_kinds, rate = some(FAULTS, ()), random.choice([0, 0.3, 0.9, 0.9])
    calls = [Call("play", int(random.integers(1 << 30))) for _ in range(random.integers(4))]

    def draw(names):
        name, fault = str(random.choice(names)), None
        saves = name in ("save", "snapshot")
        choices = fault_kinds + list(DISK_FAULTS) * 4 * saves + ["crash"] * 4 * (name == "snapshot")
        if choices and name != "play" and random.random() < rate:
            fault_kind = str(random.choice(choices))
            most = 2 if fault_kind in DISK_FAULTS and not saves else OPPORTUNITIES.get(fault_kind, 40)
            fault = Fault(fault_kind, int(random.integers(1, most + 1)))
        return Call(name, int(random.integers(1 << 30)), fault)

    calls += [draw(names) for _ in range(random.integers(15, 60))]
    for _ in range(len(calls) // 2 if kind.SIDE_CALLS else 0):
        calls.insert(random.integers(len(calls)) + 1, draw(kind.SIDE_CALLS))
    return [_perhaps_signalled(call) for call in calls]


def _perhaps_signalled(call):
    """Signals take no turns from the other faults."""
    if call.fault or call.name in ("play", "reload", "compress") or call.seed % 4:
        return call
    return call._replace(fault=Fault("signal", call.seed % OPPORTUNITIES["interrupt"] + 1))


class Run:
    """:param struck: the places at which faults have struck in earlier runs."""

    def __init__(self, seed, counts=None, struck=None):
        self.seed, self.random = seed, np.random.default_rng([seed, 0])
        self.counts, self.struck = Counter() if counts is None else counts, set() if struck is None else struck
        self.limits, self.claims, self.subject = limits.draw(self.random), faults.Claims(), None
        self.made = []  # the calls so far, each fault with the place at which it struck
        self.checkpoints = []  # what a signal's handler has saved during the latest attempt at a call

    def make(self, calls):
        kind = KINDS[self.seed % len(KINDS)]
        # First those that have the most to go wrong, and then each codec in turn.
        codecs = [*["auto", "planes", "auto", "tiles", "auto", "matches", "auto"] * 2, "album", *CODECS]
        codec = codecs[self.seed // len(KINDS) % len(codecs)]
        with ExitStack() as stack:
            for each in (*limits.patches(self.limits), *events.patches(self.counts), self.claims.patch):
                stack.enter_context(each)
            if self.seed % 2 == 0:  # nearly all frames here shrink, so no store would give way to a plain array
                stack.enter_context(patch.object(field, "_UNSHRUNK_SHARE", 0))
            stack.enter_context(patch.dict(registry._CLASSES, album=Album))
            stack.enter_context(patch("os.fsync", lambda _: None))  # it would only wait
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=WINDOWS)))
            self.subject = kind(self.random, "auto" if (kind, codec) == (Array, "plain") else codec, folder)
            self.subject.budget().use_directory(self.subject.directory)
            self.counts[f"{kind.__name__} with {codec}"] += 1
            self.counts[f"{kind.__name__} in a directory"] += bool(self.subject.directory)
            for call in calls:
                self.made.append(call)
                (self._play if call.name == "play" else self._call)(call, np.random.default_rng(call.seed))
                self.subject.check()
                self.counts["calls"] += 1

    def _play(self, call, random):
        """No more adds than there are rows, so that each is still held when everything is read back."""
        subject = self.subject
        for _ in range(random.integers(subject.rows // 2, subject.rows) + 1):
            act = subject.add(random)
            if _on_oracle(act, subject.oracle) is REFUSED:
                break
            act.on_ours(subject.ours)
        assert_same(subject.view(subject.ours), subject.view(subject.oracle), "everything")

    def _call(self, call, random):
        draw = getattr(self.subject, call.name)
        act, name = draw(random), f"{type(self.subject).__name__}.{call.name}"
        if not call.fault:
            self._judge([(act, _on_ours(act, self.subject.ours))], call.name)
            return
        striker = faults.Striker(call.fault, name, self.struck)
        try:
            stopped = self._is_stopped(act, call, striker, random)
            while striker.again:
                self.subject.check()
                act = act if stopped else draw(random)  # the same write again would change nothing, torn or not
                stopped = self._is_stopped(act, call, striker, random)
        finally:
            self.counts["faults"] += sum(map(bool, striker.places))
            if call.fault.kind not in ("max_bytes", "crash"):
                replay = call.fault._replace(places=tuple(striker.places))
                self.made[-1] = call._replace(fault=replay if any(striker.places) or self.checkpoints else None)

    def _is_stopped(self, act, call, striker, random):
        """Make one attempt at a call, and judge what it did."""
        kind, other = call.fault.kind, []
        striker.begin_attempt(self.subject.has_wrapped())
        self.checkpoints = []
        before = self.subject.view(self.subject.oracle) if kind == "signal" else None
        try:
            result = self._under(striker, lambda: _on_ours(act, self.subject.ours), call, random, other)
        except BaseException as error:
            over_limit = isinstance(error, sb3buf.MemoryLimitError) and kind == "max_bytes"
            if isinstance(error, AssertionError) or not (over_limit or faults.is_injected(error)):
                raise
            stopped = self._judge_failure(act, kind)
        else:
            assert not (kind == "interrupt" and striker.place), "Ctrl-C was swallowed"
            self._judge([(act, result), *other], call.name)
            self.counts["a short write was completed"] += bool(striker.place and kind == "short write")
            stopped = False
        for found in self.checkpoints:
            self._judge_checkpoint(found, before)
        return stopped

    def _under(self, striker, work, call, random, other):
        """Do the work while its fault lies in wait. Another thread's act and result are put in ``other``."""
        kind, subject = call.fault.kind, self.subject
        if kind == "interrupt":
            return faults.interrupted(work, striker)
        if kind == "signal":
            return faults.signalled(work, striker, partial(self._handle_signal, call, len(striker.places)))
        if kind in ("memory", "limit"):
            return self.claims.refused(work, striker)
        if kind in DISK_FAULTS:
            return faults.on_a_failing_disk(work, striker)
        if kind == "crash":
            self.counts["a snapshot was stopped at every file operation"] += 1
            return faults.stopping_at_files(
                work, lambda: subject.snapshots.pending and subject.snapshots.check_pending()
            )
        if kind == "max_bytes" and call.name not in subject.ALONE:
            return self._near_max_bytes(work, 4 * striker.fault.number)
        if kind == "thread" and call.name not in subject.ALONE:
            act = getattr(subject, random.choice(subject.INTRUDERS))(random)

            def intrude():
                state = np.random.get_state()
                other.append((act, _on_ours(act, subject.ours)))
                np.random.set_state(state)

            return faults.intruded(work, striker, intrude, subject.locks())
        return work()

    def _handle_signal(self, call, attempt, is_last):
        """Save, as a job does that is being pre-empted, and then go on or exit."""
        random = np.random.default_rng([call.seed, attempt])
        how = "copy"
        if call.name in ("save", "snapshot"):
            how = call.name
            self.counts["a signal's handler saved during a save"] += 1
        elif is_last and "save" in self.subject.CALLS:
            how = random.choice(["save", "snapshot", "copy"], p=[0.05, 0.05, 0.9])  # all take the same state
        self.checkpoints.append(self.subject.checkpoint(how))
        if is_last and random.random() < 0.2:
            raise SystemExit("injected")

    def _judge_checkpoint(self, found, before):
        after = self.subject.view(self.subject.oracle)
        if is_same(found, before):
            self.counts["a signal's handler saved the state before a call"] += not is_same(found, after)
        else:
            assert_same(found, after, "neither as before the call nor as after it: the handler's checkpoint")
            self.counts["a signal's handler saved the state after a call"] += 1

    def _near_max_bytes(self, work, room):
        budget = self.subject.budget()
        budget.max_bytes = limit = budget.held + room
        try:
            return work()
        finally:
            budget.max_bytes = None
            assert budget.held <= limit, f"{budget.held} bytes are held, under max_bytes={limit}"

    def _judge(self, outcomes, name):
        """The results and the state are those of the oracle, after the calls in one order or the other."""
        subject, found = self.subject, self.subject.view(self.subject.ours)
        for order in [outcomes[::-1], outcomes] if len(outcomes) > 1 else [outcomes]:
            oracle = clone(subject.oracle)
            results = [_on_oracle(act, oracle) for act, _ in order]
            expected = [it is REFUSED for it in results], results, subject.view(oracle)
            got = [it is REFUSED for _, it in order], [it for _, it in order], found
            if order is outcomes:
                assert_same(got, expected, "the results and the state")
            elif not is_same(got, expected):
                continue
            subject.oracle = oracle
            if len(order) > 1:
                self.counts[f"another thread came {'last' if order is outcomes else 'first'}"] += 1
            if (outcomes[0][1] is REFUSED) == (name == "refused"):
                self.counts[f"{type(subject).__name__}.{name}"] += 1
            return

    def _judge_failure(self, act, kind):
        """Returns True if nothing has changed. Otherwise the fault came too late, and all of the call has happened."""
        subject, found = self.subject, self.subject.view(self.subject.ours)
        subject.snapshots.settle()
        if is_same(found, subject.view(subject.oracle)):
            self.counts[f"{kind} stopped a call"] += 1
            self.counts["a full disk stopped an add"] += (kind, self.made[-1].name) == ("full disk", "add")
            return True
        _on_oracle(act, subject.oracle)
        assert_same(found, subject.view(subject.oracle), "neither as before the call nor as after it: the state")
        assert kind in ("interrupt", "signal", "memory", "limit"), "the call raised, and yet it happened"
        self.counts[f"{kind} came too late to stop a call"] += 1
        return False


def _on_ours(act, ours):
    try:
        return act.on_ours(ours)
    except (*REFUSALS, AssertionError) as error:
        if faults.is_injected(error) or isinstance(error, sb3buf.FormatError) or not _is_refusal(error):
            raise
        return REFUSED


def _on_oracle(act, oracle):
    try:
        return (act.on_oracle or act.on_ours)(oracle)
    except (*REFUSALS, AssertionError) as error:
        if not _is_refusal(error):
            raise
        return REFUSED


def _is_refusal(error):
    """SB3 refuses to give batches from a rollout that is not full with an assertion that says nothing."""
    return not isinstance(error, AssertionError) or error.args == ("",) or "must be full" in str(error)


def expected_events():
    return [
        *events.RARE,
        *(f"{kind.__name__} with {codec}" for kind in KINDS for codec in CODECS),
        *(f"{kind.__name__}.{name}" for kind in KINDS for name in (*kind.CALLS, *kind.SIDE_CALLS)),
        *(f"{kind} stopped a call" for kind in (*FAULTS, *DISK_FAULTS) if kind not in ("thread", "short write")),
        "interrupt came too late to stop a call",
        *(f"{kind.__name__} in a directory" for kind in KINDS),
        "a full disk stopped an add",
        "a snapshot was stopped at every file operation",
        "a short write was completed",
        "a signal's handler saved the state before a call",
        "a signal's handler saved the state after a call",
        "a signal's handler saved during a save",
        "another thread came first",
        "another thread came last",
    ]
