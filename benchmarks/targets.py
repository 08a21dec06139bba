"""The project's targets, each with the figure that decides it."""

import operator
from collections.abc import Callable, Iterator
from functools import partial
from statistics import harmonic_mean
from typing import Any, NamedTuple

from benchmarks.markdown import number
from benchmarks.results import MEANS, Entry, all_comparisons, per_transition, speedup
from benchmarks.workloads import CROWD, GAMES, GAMES_AND_MAPS, GREY, LONG_GAME, LOOPED, MAIN, MINIGRID, OTHER, UNTUNED

_RELATIONS = {"≤": operator.le, "<": operator.lt, "≥": operator.ge, ">": operator.gt}
_AGAINST = {"stock": "stock's", "cpprb": "cpprb's", "extra-zstd": "sb3-extra-buffers' with zstd"}


class Target(NamedTuple):
    data: str
    measure: str
    relation: str
    bound: float
    figure: Callable[[], float]
    unit: str = "×"


class Verdict(NamedTuple):
    data: str
    measure: str
    target: str
    measured: str
    outcome: str  # "met", "missed" or "not run"


def verdicts(results: dict[str, Any]) -> Iterator[Verdict]:
    groups = _workloads, _refills, _growth, _million, _priorities, _whole_runs
    targets = [target for group in groups for target in group(results)]
    for data, measure, relation, bound, figure, unit in targets:
        wanted = f"{relation} {bound:g}{unit}"
        try:
            value = figure()
        except KeyError:  # that section or workload is not in the results
            yield Verdict(data, measure, wanted, "", "not run")
            continue
        shown = str(value) if isinstance(value, int) else number(value)
        if float(shown.replace(",", "")) == bound != value:  # rounding would hide which side it is on
            shown = f"{value:.5g}"
        yield Verdict(data, measure, wanted, shown + unit, "met" if _RELATIONS[relation](value, bound) else "missed")


def _workloads(results: dict[str, Any]) -> Iterator[Target]:
    entries = all_comparisons(results)
    batch_sizes = {workload.name: workload.batch_sizes for workload in MAIN + OTHER} | {"atari": LONG_GAME.batch_sizes}

    def figure(data: str, key: str, name: str = "ours") -> float:
        return entries[data]["rows"][name][key]

    def size(data: str, bound: float, label: str, reference: Callable[[], float]) -> Target:
        return Target(data, f"size ÷ {label}", "≤", bound, lambda: figure(data, "reported") / reference())

    def limit(data: str, method: str) -> float:
        return entries[data]["limits"][method]

    def faster(data: str, batch: int, against: str = "stock") -> float:
        return speedup(entries[data], batch, against=against)

    def sampling(data: str, bound: float, against: str = "stock", relation: str = "≥") -> Iterator[Target]:
        for batch in batch_sizes[data]:
            measure = f"speed at batch {batch} ÷ {_AGAINST[against]}"
            yield Target(data, measure, relation, bound, partial(faster, data, batch, against))

    def adding(data: str, bound: float, against: str = "stock") -> Target:
        measure = f"add time ÷ {_AGAINST[against]}"
        return Target(data, measure, "≤", bound, lambda: figure(data, "add") / figure(data, "add", against))

    def no_larger(data: str, bound: float = 1) -> Target:
        return size(data, bound, "0.1's", partial(figure, data, "reported", "release"))

    def one_thread(data: str, bound: float) -> Target:
        measure = "speed at batch 256 on one thread ÷ stock's"
        return Target(data, measure, "≥", bound, lambda: speedup(entries[data], 256, "ours-1"))

    def over_png(data: str) -> float:
        return figure(data, "reported") / limit(data, "png")

    def regressed(game: str) -> bool:
        return no_larger(game).figure() > 1.05 and faster(game, 256, "release") < 2

    games, speed = MEANS["rendered"], "speed at batch 256 ÷ stock's"
    yield Target("rendered", "size ÷ PNG", "≤", 0.75, partial(over_png, "rendered"))
    yield Target("rendered", speed, "≥", 1, partial(faster, "rendered", 256))
    yield adding("rendered", 4)
    yield Target("rendered", "worst game's size ÷ PNG", "≤", 1.05, lambda: max(map(over_png, games)))
    yield Target("rendered", f"worst game's {speed}", "≥", 0.5, lambda: min(faster(game, 256) for game in games))
    regressions = "games over 5% larger than in 0.1 and not twice as fast"
    yield Target("untuned", regressions, "≤", 0, lambda: sum(regressed(game.name) for game in UNTUNED), "")

    yield no_larger("masks")
    yield one_thread("masks", 1)
    yield from sampling("masks", 1.5)
    yield adding("masks", 1.5)

    yield no_larger("atari")
    yield from sampling("atari", 2)
    yield from sampling("atari", 1, "cpprb", ">")
    slowest = "slowest game's speed ÷ stock's, either batch"
    yield Target("atari", slowest, "≥", 1, lambda: min(faster(game, batch) for game in GAMES for batch in (32, 256)))
    yield adding("atari", 2)

    for source in ("masks", "MsPacman"):
        yield size(f"float-{source}", 1.1, "our uint8 size", partial(figure, source, "reported"))
        yield from sampling(f"float-{source}", 1)
        yield adding(f"float-{source}", 2)

    yield no_larger("rgb")
    yield size("rgb", 0.5, "per-frame zstd3, in the better order", partial(limit, "rgb", "zstd-3"))
    yield one_thread("rgb", 0.8)
    yield adding("rgb", 1, "extra-zstd")

    yield size("noise", 1.02, "its distinct frames", partial(limit, "noise", "distinct"))
    yield from sampling("noise", 0.9)
    yield adding("noise", 2)

    yield size("vectors", 1, "stock's", partial(figure, "vectors", "reported", "stock"))
    yield from sampling("vectors", 0.9)
    yield adding("vectors", 1.3)

    for workload, size_bound in ((GREY, 1.15), (MINIGRID, 1)):
        yield no_larger(workload.name, size_bound)
        yield from sampling(workload.name, 1)
    yield from sampling(CROWD.name, 0.7)

    def worst_size() -> float:
        return max(figure(one.name, "reported") / limit(one.name, "zstd-3") for one in GAMES_AND_MAPS)

    def worst_speed() -> float:
        return min(faster(one.name, batch) for one in GAMES_AND_MAPS for batch in one.batch_sizes)

    yield Target("other games and maps", "worst size ÷ per-frame zstd3", "≤", 1, worst_size)
    yield Target("other games and maps", "worst speed ÷ stock's", "≥", 1, worst_speed)


def _refills(results: dict[str, Any]) -> Iterator[Target]:
    def worst_lap() -> float:
        laps = results["laps"][CROWD.name]
        return max(map(operator.truediv, laps["ours"], laps["stock"]))

    def longest() -> float:
        return 1e3 * results["stall"][LOOPED.name]["ours"]["longest"]

    yield Target(CROWD.name, "add time ÷ stock's, worst lap", "≤", 4, worst_lap)
    yield Target("ten million slots", "longest add once full", "≤", 10, longest, " ms")


def _slowdown(entry: Entry) -> float:
    return max(seconds / entry["small"]["sample"][size] for size, seconds in entry["large"]["sample"].items())


def _growth(results: dict[str, Any]) -> Iterator[Target]:
    def size(data: str) -> float:
        small, large = (per_transition(results["tenfold"][data][key])["reported"] for key in ("small", "large"))
        return large / small

    def slowdown(data: str) -> float:
        return _slowdown(results["tenfold"][data])

    for data in ("masks", LONG_GAME.name):
        yield Target(f"10× {data}", "size of a transition ÷ that at 1×", "≤", 1, partial(size, data))
        yield Target(f"10× {data}", "time per batch ÷ that at 1×, worst batch", "≤", 1.5, partial(slowdown, data))


def _million(results: dict[str, Any]) -> Iterator[Target]:
    def entry() -> Entry:
        return results["million"][LONG_GAME.name]

    def large(key: str) -> float:
        return entry()["large"][key]

    def in_memory() -> float:
        return large("reported") + large("scalar_bytes")

    target = partial(Target, "a million")
    yield target("resident growth ÷ `observation_nbytes`", "≤", 1.25, lambda: large("resident") / large("reported"))
    yield target("time per batch ÷ that at 40,000, worst batch", "≤", 1.5, lambda: _slowdown(entry()))
    yield target("file ÷ observations and SB3's arrays", "≤", 1.1, lambda: large("file_bytes") / in_memory())
    for action in ("save", "load"):
        yield target(action, "<", 5, partial(large, action), " s")


def _priorities(results: dict[str, Any]) -> Iterator[Target]:
    def figure(name: str, key: str = "prioritized") -> float:
        return results["priorities"]["vectors"][name][key]

    target = partial(Target, "a million priorities")
    yield target("speed of drawing and updating 256 ÷ cpprb's", "≥", 1, lambda: figure("cpprb") / figure("ours"))
    yield target("resident size of a slot's", "≤", 24, partial(figure, "ours", "slot_bytes"), " B")


def _whole_runs(results: dict[str, Any]) -> Iterator[Target]:
    def ratio(name: str) -> float:
        return harmonic_mean(results["training"][name]["ours"]) / harmonic_mean(results["training"][name]["stock"])

    def worst(key: str) -> float:
        return max(entry[key] for entry in results["startup"].values())

    yield Target("PPO on masks", "steps per second ÷ stock's", "≥", 0.98, partial(ratio, "ppo-masks"))
    yield Target("DQN on Atari", "steps per second ÷ stock's", "≥", 0.98, partial(ratio, "dqn-atari"))
    yield Target("first use", "compiling, worst workload", "<", 20, partial(worst, "compile"), " s")
    yield Target("later use", "first batch after importing SB3, worst workload", "≤", 1, partial(worst, "warm"), " s")
