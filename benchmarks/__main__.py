"""The command line: ``python -m benchmarks [section ...]``."""

import argparse
import os
from time import perf_counter

from benchmarks import report, tables
from benchmarks.contenders import CONTENDERS, REVISION, Contender
from benchmarks.installs import unpack
from benchmarks.markdown import table
from benchmarks.sections import APART, SECTIONS, TRAINING_TURNS, Run, run_apart
from benchmarks.workloads import GAMES, GROUPS, LOOPED, MAIN, OTHER, RENDERED, TITLES, UNTUNED

_WORKLOADS = ["atari", *(one.name for one in (*MAIN, *RENDERED, *UNTUNED, *OTHER, LOOPED)), *TRAINING_TURNS]
_WITH_REVISION = {*tables.COMPARED, "laps", "stall", "calls"}
_WITH_DEVICE = {*tables.COMPARED, "million"}


def main() -> None:
    args = _parse()
    is_simulated = os.environ.get("NUMBA_ENABLE_CUDASIM") == "1"
    is_whole = not args.only and args.shrink == 1 and args.device == "cpu" and not is_simulated
    run = Run(args.only, args.workloads, args.shrink, args.device, args.patience)
    with run.resources:
        for section in args.sections:
            if section != "report":
                _run_section(section, run, keep=is_whole)
    if is_whole:
        _write_pages()


def _run_section(section: str, run: Run, keep: bool) -> None:
    start = perf_counter()
    show = tables.contenders if section in tables.COMPARED else table
    entries = {}
    results = run_apart(section, run.shrink) if section in APART else SECTIONS[section](run)
    for name, entry in results:
        entries[name] = entry
        print(f"\n{section}: {name}\n\n{show(entry)}", flush=True)
        if keep:
            report.store(section, name, entry)
    means = tables.with_means(entries)
    for group in GROUPS.keys() & means:
        print(f"\n{section}: {TITLES[group]}\n\n{show(means[group])}")
    if entries:
        print(f"\n{section} took {perf_counter() - start:.0f} s", flush=True)


def _write_pages() -> None:
    results = report.load()
    if not results:
        raise SystemExit("There are no results yet; run a section first.")
    kept = report.report(results)
    print("Wrote the pages.")
    if kept:
        print(f"These tables lack results, and stay as they were: {', '.join(kept)}")


def _parser() -> argparse.ArgumentParser:
    lines = ["sections:"]
    lines += [f"  {name:12}{section.__doc__}" for name, section in SECTIONS.items()]
    lines += [f"  {name:12}{text}" for name, (_, text) in APART.items()]
    lines += [f"  {'report':12}only rewrite the pages"]
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description="Measure, and write the pages. A run with --against, --only, --shrink or --device just prints.",
        epilog="\n".join(lines),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("sections", nargs="*", metavar="section", help="by default, all that can run here")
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
        args.sections = _default_sections(args)
    if args.workloads and "atari" in args.workloads:
        args.workloads += GAMES
    return args


def _default_sections(args: argparse.Namespace) -> list[str]:
    if args.only or args.device != "cpu":
        return ["peers"]
    if args.workloads:
        return list(SECTIONS)
    sections = [*SECTIONS, *APART]
    if not _has_gpu():
        sections.remove("gpu")
    return sections


def _has_gpu() -> bool:
    import torch  # slow to import, and a quick run needs none of it here

    return torch.cuda.device_count() > 0  # is_available would start CUDA, which a forked section cannot use


def _check(args: argparse.Namespace) -> None:
    """Refuse an unknown name, and an option that some of the sections would ignore."""
    _check_names(args.sections, [*SECTIONS, *APART, "report"])
    _check_names(args.only or [], list(CONTENDERS))
    _check_names(args.workloads or [], _WORKLOADS)
    if args.shrink < 1 or not args.patience > 0:
        raise ValueError("--shrink and --patience must be positive")
    sections = set(args.sections)
    apart = sections & set(APART)
    if apart and (args.only or args.workloads):
        raise ValueError(f"--only and --workloads do not apply to the section {min(apart)}")
    if args.against is not None and sections - _WITH_REVISION:
        raise ValueError(f"--against applies to the sections {', '.join(sorted(_WITH_REVISION))}")
    if args.device == "cuda":
        if not _has_gpu():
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
