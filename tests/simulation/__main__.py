"""Search with new seeds for as long as asked: `make soak MINUTES=60`."""

import argparse
import faulthandler
import secrets
import time
from collections import Counter

import numba

from simulation.search import ROUND, missing, search

LONGEST_RUN = 1200  # seconds; the first runs compile every kernel

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("minutes", type=float)
parser.add_argument("seed", type=int, nargs="?", default=secrets.randbelow(1 << 30))
arguments = parser.parse_args()
name, end = "checked" if numba.config.BOUNDSCHECK else "plain", time.monotonic() + 60 * arguments.minutes


def keep_going():
    faulthandler.dump_traceback_later(LONGEST_RUN, exit=True)  # a run that hangs shows where, and fails
    return time.monotonic() < end


faulthandler.enable()
total, seed = Counter(), arguments.seed
while keep_going():
    print(f"{name}: {total['runs']:,} runs so far; starting a round at seed {seed}", flush=True)
    total += search(seed, keep_going)
    seed += ROUND
print(f"{name}: nothing failed in {total['runs']:,} runs, with {total['calls']:,} calls and {total['faults']:,} faults")
if never := missing(total):
    print(f"{name}: {len(never)} kinds of event never came, such as {never[0]!r}; a longer search meets them")
