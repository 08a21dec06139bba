"""The command line: ``python -m benchmarks [section ...]``."""

import argparse
from time import perf_counter

from benchmarks import report, tables
from benchmarks.contenders import CONTENDERS, REVISION, Contender
from benchmarks.installs import unpack
from benchmarks.markdown import table
from benchmarks.sections import SECTIONS, TRAINING_TURNS, Run
from benchmarks.workloads import GAMES, GROUPS, LOOPED, MAIN, OTHER, RENDERED, TITLES, UNTUNED

_WORKLOADS = ["atari", *(one.name for one in (*MAIN, *RENDERED, *UNTUNED, *OTHER, LOOPED)), *TRAINING_TURNS]
_WITH_REVISION = *tables.COMPARED, "laps", "stall"


def main() -> None:
    args = _parse()
    if args.sections == ["gpu"]:
        from benchmarks import gpu

        print(gpu.run())
        return
    quick = args.only or args.shrink > 1 or args.device != "cpu"
    run = Run(args.only, args.workloads, args.shrink, args.device, args.patience)
    with run.resources:
        for section in filter(SECTIONS.get, args.sections):
            start, entries, show = perf_counter(), {}, tables.contenders if section in tables.COMPARED else table
            for name, entry in SECTIONS[section](run):
                entries[name] = entry
                print(f"\n{section}: {name}\n\n{show(entry)}", flush=True)
                if not quick:
                    report.store(section, name, entry)
            for group in GROUPS.keys() & (means := tables.with_means(entries)):
                print(f"\n{section}: {TITLES[group]}\n\n{show(means[group])}")
            if entries:
                print(f"\n{section} took {perf_counter() - start:.0f} s", flush=True)
    if quick:
        return
    if not (results := report.load()):
        raise SystemExit("There are no results yet; run a section first.")
    kept = report.report(results)
    print("Wrote the pages." + f" These tables lack results, and stay as they were: {', '.join(kept)}" * bool(kept))


def _parse() -> argparse.Namespace:
    sections = {**{name: section.__doc__ for name, section in SECTIONS.items()}, "report": "only rewrite the pages"}
    sections["gpu"] = "batches on a GPU, from stock SB3 and from both decoders; runs alone, and only prints"
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description="Measure, and write the pages. A run with --against, --only, --shrink or --device just prints.",
        epilog="sections:\n" + "\n".join(f"  {name:10}{text}" for name, text in sections.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("sections", nargs="*", metavar="section", help="by default, all")
    parser.add_argument("--against", metavar="REVISION", help="also measure sb3buf as it was at this git revision")
    parser.add_argument("--only", type=_split, metavar="A,B", help=f"contenders: {', '.join(CONTENDERS)}")
    parser.add_argument("--workloads", type=_split, metavar="A,B", help=", ".join(_WORKLOADS))
    parser.add_argument("--shrink", type=int, default=1, metavar="N", help="use 1/N of each workload")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="where batches are delivered")
    parser.add_argument(
        "--patience", type=float, default=1, metavar="S", help="seconds for a peer to fill in (default 1; inf for all)"
    )
    args = parser.parse_args()

    for given, known in ((args.sections, sections), (args.only, CONTENDERS), (args.workloads, _WORKLOADS)):
        if unknown := [name for name in given or () if name not in known]:
            parser.error(f"unknown name {unknown[0]!r}; choose from {', '.join(known)}")
    if "gpu" in args.sections and vars(args) != vars(parser.parse_args(["gpu"])):
        parser.error("gpu runs alone, without other sections or options")
    if args.shrink < 1 or not args.patience > 0:
        parser.error("--shrink and --patience must be positive")
    if args.device == "cuda":
        import torch

        if not torch.cuda.is_available():
            parser.error("--device cuda needs a GPU and a CUDA build of torch")
        if others := {"waiting", "laps", "stall", "priorities", "training", "startup"} & set(args.sections):
            parser.error(f"--device applies to sampling, not to the {min(others)} section")
    if args.against is not None:
        if set(args.sections) - set(_WITH_REVISION):
            parser.error(f"--against applies to the sections {', '.join(_WITH_REVISION)}")
        try:
            options: dict[str, object] = {"folder": str(unpack(args.against))}
        except (OSError, ValueError) as error:
            parser.error(f"--against: {error}")
        CONTENDERS[REVISION] = Contender(f"sb3buf at {args.against}", "adapters.Ours", options)
        args.only = [*(args.only or ["ours", "stock"]), REVISION]
    args.sections = args.sections or (["peers"] if args.only or args.device != "cpu" else list(SECTIONS))
    if args.workloads and "atari" in args.workloads:
        args.workloads += GAMES
    return args


def _split(text: str) -> list[str]:
    return text.split(",")


if __name__ == "__main__":
    main()
