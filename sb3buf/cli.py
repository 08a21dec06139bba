"""The ``sb3buf`` command. Each subcommand imports what it needs, so that ``--help`` loads no torch."""

import argparse
import codecs
import io
import os
import re
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import sb3buf
from sb3buf import lab
from sb3buf.lab.counts import parse_count

_FILE = "a .npy or .npz file, a folder of PNG, JPEG or .npy frames, or a file that sb3buf.save wrote"
_PLAINER = str.maketrans({"×": "x", "µ": "u", "–": "-", "…": "..."})


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status: 0, 1 if it failed, 2 for wrong usage, 130 if interrupted."""
    codecs.register_error("sb3buf-plainer", _plainer)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="sb3buf-plainer")
    try:
        args = _parser().parse_args(argv)
    except SystemExit as stop:
        return int(stop.code or 0)
    try:
        args.run(args)
        sys.stdout.flush()
    except KeyboardInterrupt:
        print("sb3buf: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:  # as under `| head`; Python would complain again as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except Exception as error:  # envs and file readers raise classes of their own
        if args.traceback:
            raise
        plain = isinstance(error, ValueError | OSError | ImportError) and str(error)
        _complain(f"sb3buf {args.command}", str(error) if plain else f"{type(error).__name__}: {error}")
        return 1
    return 0


def _plainer(error: Any) -> tuple[str, int]:
    """What to print for letters that the output's encoding lacks."""
    plainer = error.object[error.start : error.end].translate(_PLAINER)
    return plainer.encode("ascii", "backslashreplace").decode(), error.end


def _complain(program: str, message: str) -> None:
    from sb3buf.lab.info import printable

    print(f"{program}: error: {printable(' '.join(message.split()))}", file=sys.stderr)


def _given(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    """The options that were typed, so that the defaults stay with the functions."""
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}


def _demo(args: argparse.Namespace) -> None:
    from sb3buf import hub

    hub.demo(**_given(args, "steps", "seed"))


def _table(args: argparse.Namespace) -> None:
    if args.replay:
        print(lab.replay_table(steps=args.steps, progress=True))
        return
    from sb3buf import envs, hub

    if args.recording:
        frames = lab.open_frames(hub.load_recording("masks"))
        if args.steps:
            frames = frames.first(args.steps * frames.envs)
    else:
        stream = envs.workload("masks", args.steps)
        print(f"Capturing {stream.n_envs} envs × {len(stream):,} masks from ViZDoom", file=sys.stderr)
        frames = lab.open_frames(hub.record(stream))
    print(lab.masks_table(frames, progress=True))


def _train(args: argparse.Namespace) -> None:
    from sb3buf import hub

    options = _given(args, "seed", "steps", "episodes")
    print(hub.train(args.agent, args.env_id, folder=args.folder, progress=True, **options))
    print(f"Saved in {args.folder}; read it with sb3buf.hub's load functions and folder={args.folder!r}")


def _estimate(args: argparse.Namespace) -> None:
    options = _given(args, "transitions", "seed", "compression_method", "directory")
    print(sb3buf.estimate(args.env_id, args.buffer_size, rollout=args.rollout, **options))


def _compare(args: argparse.Namespace) -> None:
    frames = lab.open_frames(args.file, **_given(args, "key", "axes", "size", "match"))
    print(table := lab.compare(frames, args.codec, args.max_frames, progress=True))
    if not table.sizes:
        raise ValueError("every codec failed")


def _info(args: argparse.Namespace) -> None:
    from sb3buf.lab.info import check, describe, load_if_ours

    loaded = load_if_ours(args.file)
    print(describe(args.file, loaded, verified=not args.check), flush=True)
    if args.check:
        faults, verdict = check(args.file, loaded)
        print("", *(faults or [verdict]), sep="\n", flush=True)
        if faults:
            raise ValueError(verdict)


def _notebooks(args: argparse.Namespace) -> None:
    from sb3buf.course import write_course

    written, kept = write_course(args.folder)
    print(f"Wrote {len(written)} file{'s' * (len(written) != 1)} to {args.folder}")
    if kept:
        print("Kept your own version of these; delete one and run this again to get ours:", *kept, sep="\n  ")
    print("To begin, run `jupyter lab` in that folder, and open notebooks/01_capture.ipynb")


def _warmup(args: argparse.Namespace) -> None:
    from sb3buf.compiling import compile_all

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "sb3buf cannot save", RuntimeWarning)  # an image's build should stop here
        compile_all()
    print("The kernels are compiled and cached.")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        _complain(self.prog, f"{message} (see {self.prog} --help)")
        raise SystemExit(2)


def _whole(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        try:
            return parse_count(text, least)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return parse


def _size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([0-9]+)[xX×]([0-9]+)", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not WIDTHxHEIGHT, such as 256x144")
    return int(match[1]), int(match[2])


def _parser() -> argparse.ArgumentParser:
    parser = _Parser("sb3buf", description="Lossless compressed buffers for Stable-Baselines3.")
    parser.add_argument("--version", action="version", version=f"sb3buf {sb3buf.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    count: dict[str, Any] = {"type": _whole(1), "metavar": "N"}
    seed: dict[str, Any] = {"type": _whole(0), "metavar": "N", "help": "default: 0"}

    def command(name: str, run: Callable[[argparse.Namespace], None], summary: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        added.add_argument("--traceback", action="store_true", help="on an error, show Python's traceback")
        added.set_defaults(run=run)
        return added

    demo = command("demo", _demo, "train PPO on Doom masks, and print its reward and its buffer's memory")
    demo.add_argument("--steps", **count, help="env steps to train for")
    demo.add_argument("--seed", **seed)

    table = command("table", _table, "capture Doom masks, and print their size and speed under each codec")
    source = table.add_mutually_exclusive_group()
    source.add_argument("--recording", action="store_true", help="use the shipped masks, which needs no ViZDoom")
    source.add_argument("--replay", action="store_true", help="print the table of Atari replay buffers instead")
    table.add_argument("--steps", **count, help="steps of each of the four envs (default: the whole workload)")

    train = command("train", _train, "train and score an agent on Doom masks, as the shipped ones were")
    train.add_argument("agent", metavar="AGENT", help="ppo, dqn or random")
    train.add_argument("env_id", metavar="ENV_ID", help="a stock Doom scenario, such as basic")
    train.add_argument("--steps", **count, help="env steps (default: as in the shipped runs)")
    train.add_argument("--episodes", **count, help="episodes that make the score")
    train.add_argument("--seed", **seed)
    train.add_argument("--folder", default="sb3buf-runs", help="where to save the run (default: %(default)s)")

    estimate = command("estimate", _estimate, "play briefly, and say whether a full buffer will fit in memory")
    estimate.add_argument("env_id", metavar="ENV_ID", help="such as PongNoFrameskip-v4 or sb3buf/basic-v0")
    estimate.add_argument("--buffer-size", **count, default=1_000_000, help="transitions in all (default: 1e6)")
    estimate.add_argument("--rollout", action="store_true", help="a rollout buffer, not a replay buffer")
    estimate.add_argument("--transitions", **count, help="how many to play")
    estimate.add_argument("--codec", dest="compression_method", metavar="NAME", help="default: auto")
    estimate.add_argument("--directory", metavar="DIR", help="keep the frames on disk there, and check its room")
    estimate.add_argument("--seed", **seed)

    compare = command("compare", _compare, "print the size and speed of every codec on your frames")
    compare.add_argument("file", metavar="FILE", help=_FILE)
    compare.add_argument("--key", help="which array of a .npz file, or which field of a buffer")
    compare.add_argument("--axes", help="a letter for each axis: T time, E envs, C channels, H height, W width")
    compare.add_argument("--size", type=_size, metavar="WIDTHxHEIGHT", help="use only the images of this size")
    compare.add_argument("--match", metavar="PATTERN", help="use only the files named so, such as 'mask_*'")
    compare.add_argument("--codec", action="append", metavar="NAME", help="try only this codec; may be repeated")
    compare.add_argument("--max-frames", **count, help="use the first N frames (default: the first 128 MiB)")

    info = command("info", _info, "describe a file, and check that it is whole")
    info.add_argument("file", metavar="FILE", help=_FILE)
    info.add_argument("--check", action="store_true", help="also decode everything, and name what cannot be read")

    notebooks = command("notebooks", _notebooks, "write the notebooks, the recipes and the manual to a folder")
    notebooks.add_argument("folder", metavar="DIR", help="made if it is missing; files that you changed there are kept")

    command("warmup", _warmup, "compile the kernels now, as when you build an image, and not on their first use")
    return parser


if __name__ == "__main__":
    sys.exit(main())
