"""What the sections come to: the table of what to expect, the targets, and where we lose.

Each raises KeyError if a workload that it needs has not been measured.
"""

from collections.abc import Iterator
from typing import Any

from benchmarks.contenders import CONTENDERS
from benchmarks.markdown import Row, number, times
from benchmarks.tables import Comparison, speedup
from benchmarks.workloads import CROWD, GROUPS, MILLION, RGB, TITLES, UNTUNED

_HEADLINE = {
    "atari": "Atari (5 games)",
    "masks": "Doom class masks",
    "rgb+mask": "Doom's screen with its mask as a fourth channel",
    "rendered": "Rendered colour (6 games: MuJoCo, Procgen, Crafter, CarRacing)",
}
_SPEED = "speed at batch 256 ÷ stock's"


def headline(compared: dict[str, Comparison]) -> Iterator[Row]:
    for name, title in _HEADLINE.items():
        ours, stock = (compared[name]["rows"][it] for it in ("ours", "stock"))
        yield {
            "Frames": title,
            "A step in SB3": f"{number(stock['reported'])} B",
            "In sb3buf": f"{number(ours['reported'])} B",
            "Smaller": times(stock["reported"] / ours["reported"]),
            "Smaller, counting batches": times(stock["resident_sampled"] / ours["resident_sampled"]),
            "Sampling speed": f"{speedup(compared[name], 256):.1f}×",
        }


def targets(compared: dict[str, Comparison], results: dict[str, Any]) -> Iterator[Row]:
    atari, rendered, million = compared["atari"], compared["rendered"], results["million"][MILLION.name][1]
    slowest = min(speedup(compared[game], 256) for game in (*GROUPS["rendered"], *(it.name for it in UNTUNED)))
    ours, *_, stock = (row["Wait of a learner that sleeps, µs"] for row in results["waiting"][RGB.name])
    ppo, dqn = (results["training"][name][0]["sb3buf ÷ stock"] for name in ("ppo-masks", "dqn-atari"))
    compiling = max(row["Compiling, s"] for [row] in results["startup"].values())
    yield target("Atari", _SPEED, speedup(atari, 256), least=2.3)
    yield target("Atari", "speed at batch 32 ÷ stock's", speedup(atari, 32), least=2.6)
    yield target("Doom masks", _SPEED, speedup(compared["masks"], 256), least=1.8)
    yield target("Rendered", "size ÷ PNG", rendered["rows"]["ours"]["reported"] / rendered["limits"]["png"], most=0.75)
    yield target("Rendered", _SPEED, speedup(rendered, 256), least=1.3)
    yield target("Rendered", "speed at batch 32 ÷ stock's", speedup(rendered, 32), least=1.3)
    yield target("The slowest of 15 rendered games", _SPEED, slowest, least=0.7)
    yield target("Doom RGB", _SPEED, speedup(compared["rgb"], 256), least=0.75)
    yield target("Doom RGB", "a learner's wait ÷ stock's", ours / stock, most=0.5)
    yield target("Doom RGB, on one thread", _SPEED, speedup(compared["rgb"], 256, "ours-1"), least=0.8)
    yield target("28×28 masks of 4,096 envs", _SPEED, speedup(compared[CROWD.name], 256), least=0.7)
    yield target("A million Atari steps", "resident ÷ reported", million["Resident, B"] / million["Reported, B"], 1.25)
    yield target("PPO on masks", "steps a second ÷ stock's", ppo, least=0.98)
    yield target("DQN on Atari", "steps a second ÷ stock's", dqn, least=0.98)
    yield target("First use", "compiling, at worst", compiling, most=20, unit=" s")


def target(data: str, measure: str, value: float, most: float = 0, least: float = 0, unit: str = "×") -> Row:
    bound, sign, met = (most, "≤", value <= most) if most else (least, "≥", value >= least)
    hidden = number(value) == number(bound)  # rounding would hide which side it is on
    shown, outcome = f"{value:.5g}" if hidden else number(value), "met" if met else "**missed**"
    cells = data, measure, f"{sign} {bound:g}{unit}", shown + unit, outcome
    return dict(zip(("Data", "Measure", "Target", "Measured", "Outcome"), cells, strict=True))


def losses(compared: dict[str, Comparison]) -> Iterator[Row]:
    """For each workload that the peers run, and each measure that we do not lead, the contender that does."""
    for data, title in TITLES.items():
        rows = {name: row | row["sample"] for name, row in compared[data]["rows"].items() if name != "ours-1"}
        labels = {"resident": "resident, B", "resident_sampled": "resident after sampling, B", "add": "add, µs"}
        for key, label in (labels | {it: f"batch of {it}, µs" for it in rows["ours"]["sample"]}).items():
            (best, leader), ours = min((row[key], name) for name, row in rows.items()), rows["ours"][key]
            if 0 < best < ours:
                scale = 1e6 if label.endswith("µs") else 1
                figures = {"Leader's": best * scale, "sb3buf's": ours * scale, "Ours ÷ leader's": ours / best}
                yield {"Data": title, "Measure": label, "Leader": CONTENDERS[leader].label, **figures}
