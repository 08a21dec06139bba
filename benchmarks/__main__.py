"""The command line: ``python -m benchmarks [section ...]``."""

import argparse
import multiprocessing
from pkgutil import resolve_name
from time import perf_counter

from benchmarks import report, tables
from benchmarks.contenders import CONTENDERS, REVISION, Contender
from benchmarks.installs import unpack
from benchmarks.markdown import table
from benchmarks.sections import SECTIONS, TRAINING_TURNS, Run
from benchmarks.workloads import GAMES, GROUPS, LOOPED, MAIN, OTHER, RENDERED, TITLES, UNTUNED

# These sections have no contenders to choose, and print a table for another page of the manual. They run when named.
# Each has its module, in which a function of its name gives the rows, and its line in the help.
_PRINTED = {
    "disk": ("disk", "buffers in a directory, and snapshots; needs 20 GB free under .bench_cache"),
    "datasets": ("datasets", "behaviour cloning's samples a second, against HDF5, zarr, PNG and video"),
    "write_back": ("write_back", "updating latents in a TrajectoryBuffer, against NumPy"),
    "windows": ("windows", "drawing windows by priority from a million steps, against drawing them evenly"),
    "views": ("views", "Doom's screen, mask and depth in one array, against the keys of a Dict"),
    "cliffwalk": ("cliffwalk", "updates that the Blind Cliffwalk needs, with and without priorities"),
    "actors": ("distributed", "RayVecEnv's traffic and speed"),
    "remote": ("distributed", "PPO on a Doom that plays in another process"),
    "rllib": ("distributed", "the size of RLlib's episode buffer and of ours"),
    "gpu": ("gpu", "batches on a GPU, from stock SB3 and from both decoders"),
}
_WORKLOADS = ["atari", *(one.name for one in (*MAIN, *RENDERED, *UNTUNED, *OTHER, LOOPED)), *TRAINING_TURNS]
_WITH_REVISION = {*tables.COMPARED, "laps", "stall", "calls"}
_WITH_DEVICE = {*tables.COMPARED, "million", "tenfold"}


def main() -> None:
    args = _parse()
    is_whole = not args.only and args.shrink == 1 and args.device == "cpu"
    run = Run(args.only, args.workloads, args.shrink, args.device, args.patience)
    with run.resources:
        for section in args.sections:
            if section in SECTIONS:
                _run_section(section, run, keep=is_whole)
            elif section in _PRINTED:
                _run_alone(section, args.shrink)
    if is_whole and set(args.sections) - set(_PRINTED):
        _write_pages()


def _run_section(section: str, run: Run, keep: bool) -> None:
    start = perf_counter()
    show = tables.contenders if section in tables.COMPARED else table
    entries = {}
    for name, entry in SECTIONS[section](run):
        entries[name] = entry
        print(f"\n{section}: {name}\n\n{show(entry)}", flush=True)
        if keep:
            report.store(section, name, entry)
    means = tables.with_means(entries)
    for group in GROUPS.keys() & means:
        print(f"\n{section}: {TITLES[group]}\n\n{show(means[group])}")
    if entries:
        print(f"\n{section} took {perf_counter() - start:.0f} s", flush=True)


def _run_alone(section: str, shrink: int) -> None:
    """A process of its own keeps one section's libraries and allocator settings from the next."""
    process = multiprocessing.get_context("fork").Process(target=_print_section, args=(section, shrink))
    process.start()
    process.join()
    if process.exitcode:
        raise SystemExit(f"The section {section} failed.")


def _print_section(section: str, shrink: int) -> None:
    module, _ = _PRINTED[section]
    rows = resolve_name(f"benchmarks.{module}:{section}")(shrink)
    print(f"\n{section}\n\n{table(rows)}", flush=True)


def _write_pages() -> None:
    results = report.load()
    if not results:
        raise SystemExit("There are no results yet; run a section first.")
    kept = report.report(results)
    print("Wrote the pages.")
    if kept:
        print(f"These tables lack results, and stay as they were: {', '.join(kept)}")


def _parser() -> argparse.ArgumentParser:
    lines = ["sections that write the benchmark's pages:"]
    lines += [f"  {name:12}{section.__doc__}" for name, section in SECTIONS.items()]
    lines += [f"  {'report':12}only rewrite the pages", "", "sections that only print:"]
    lines += [f"  {name:12}{text}" for name, (_, text) in _PRINTED.items()]
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description="Measure, and write the pages. A run with --against, --only, --shrink or --device just prints.",
        epilog="\n".join(lines),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("sections", nargs="*", metavar="section", help="by default, all that write the pages")
    parser.add_argument("--against", metavar="REVISION", help="also measure sb3buf as it was at this git revision")
    parser.add_argument("--only", type=_split, metavar="A,B", help=f"contenders: {', '.join(CONTENDERS)}")
    parser.add_argument("--workloads", type=_split, metavar="A,B", help=", ".join(_WORKLOADS))
    parser.add_argument("--shrink", type=int, default=1, metavar="N", help="use 1/N of each workload")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="where batches are delivered")
    parser.add_argument(
        "--patience", type=float, default=1, metavar="S", help="seconds for a peer to fill in (default 1; inf for all)"
    )
    return parser


def _parse() -> argparse.Namespace:
    parser = _parser()
    args = parser.parse_args()
    try:
        _check(args)
        if args.against is not None:
            folder = unpack(args.against)
            CONTENDERS[REVISION] = Contender(f"sb3buf at {args.against}", "adapters.Ours", {"folder": str(folder)})
            args.only = [*(args.only or ["ours", "stock"]), REVISION]
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if not args.sections:
        args.sections = ["peers"] if args.only or args.device != "cpu" else list(SECTIONS)
    if args.workloads and "atari" in args.workloads:
        args.workloads += GAMES
    return args


def _check(args: argparse.Namespace) -> None:
    """Refuse an unknown name, and an option that some of the sections would ignore."""
    _check_names(args.sections, [*SECTIONS, "report", *_PRINTED])
    _check_names(args.only or [], list(CONTENDERS))
    _check_names(args.workloads or [], _WORKLOADS)
    if args.shrink < 1 or not args.patience > 0:
        raise ValueError("--shrink and --patience must be positive")
    sections = set(args.sections)
    printed = sections & set(_PRINTED)
    if printed and (args.only or args.workloads):
        raise ValueError(f"--only and --workloads do not apply to the section {min(printed)}")
    if args.against is not None and sections - _WITH_REVISION:
        raise ValueError(f"--against applies to the sections {', '.join(sorted(_WITH_REVISION))}")
    if args.device == "cuda":
        import torch

        if not torch.cuda.is_available():
            raise ValueError("--device cuda needs a GPU and a CUDA build of torch")
        if sections - _WITH_DEVICE:
            raise ValueError(f"--device applies to the sections {', '.join(sorted(_WITH_DEVICE))}")


def _check_names(given: list[str], known: list[str]) -> None:
    for name in given:
        if name not in known:
            raise ValueError(f"unknown name {name!r}; choose from {', '.join(known)}")


def _split(text: str) -> list[str]:
    return text.split(",")


if __name__ == "__main__":
    main()
