"""Many runs, and the report of one that fails."""

from collections import Counter

from simulation.running import Run, expected_events, plan

ROUND = 308  # runs: each kind of buffer with each codec, and twice over with those that come first
_SHRINKING_RUNS = 300


def search(first_seed, keep_going=lambda: True):
    """Make a round of runs, and return how often each event came. Raises AssertionError at the first that fails."""
    counts, struck = Counter(), set()
    for seed in range(first_seed, first_seed + ROUND):
        if not keep_going():
            break
        run = Run(seed, counts, struck)
        failure = None
        try:
            run.make(plan(seed))
        except Exception as error:
            failure = error
        if failure:  # shrunk out here, since no traced fault strikes while an exception is being handled
            raise AssertionError(_report(run, failure)) from failure
        counts["runs"] += 1
    return counts


def missing(counts):
    return [event for event in expected_events() if not counts[event]]


def _report(run, error):
    calls = "".join(f"    {call},\n" for call in shrink(run.seed, run.made, type(error)))
    return (
        f"seed {run.seed} failed: {type(error).__name__}: {error}\n{run.subject}\n{run.limits}\n"
        f"To see it again, with tests/ on the path:\n\nfrom simulation.running import Call, Fault, Run\n"
        f"Run({run.seed}).make([\n{calls}])"
    )


def shrink(seed, calls, failure):
    """Leave out ever shorter stretches of calls, and then single faults, for as long as the run still fails."""
    tries = iter(range(_SHRINKING_RUNS))

    def fails(fewer):
        if next(tries, None) is None:
            return False
        try:
            Run(seed).make(fewer)
        except Exception as error:
            return type(error) is failure
        return False

    length = len(calls)
    while length := length // 2:
        for start in reversed(range(0, len(calls), length)):
            if fails(fewer := calls[:start] + calls[start + length :]):
                calls = fewer
    for at, call in enumerate(calls):
        if call.fault and fails(fewer := [*calls[:at], call._replace(fault=None), *calls[at + 1 :]]):
            calls = fewer
    return calls
