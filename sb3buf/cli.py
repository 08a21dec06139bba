"""The ``sb3buf`` command.

Each subcommand is a function, which gets the options that were typed as keyword arguments. So the defaults stay with
the library's functions. ``envs``, ``hub`` and ``lab`` load lazily, so ``--help`` loads no torch.
"""

import codecs
import io
import os
import re
import sys
import warnings
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import sb3buf
from sb3buf import envs, hub, lab
from sb3buf.compiling import compile_all
from sb3buf.course import write_course
from sb3buf.lab import info
from sb3buf.lab.text import parse_count, printable

_FILE_HELP = "a picture, a video, a file of NumPy, HDF5 or sb3buf, or a folder"
_PLAIN_LETTERS = str.maketrans({"×": "x", "µ": "u", "–": "-", "…": "..."})


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status: 0, 1 if it failed, 2 for wrong usage, 130 if interrupted."""
    codecs.register_error("sb3buf-plain", _plain_letters)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="sb3buf-plain")
    try:
        options = vars(_parser().parse_args(argv))
    except SystemExit as stop:
        return int(stop.code or 0)
    command = options.pop("command")
    run = options.pop("run")
    show_traceback = options.pop("traceback", False)
    try:
        run(**options)
        sys.stdout.flush()
    except KeyboardInterrupt:
        print("sb3buf: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:  # as under `| head`; Python would complain again as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except Exception as error:  # envs and file readers raise classes of their own
        if show_traceback:
            raise
        message = str(error)
        if not message or not isinstance(error, ValueError | OSError | ImportError):
            message = f"{type(error).__name__}: {error}"
        _complain(f"sb3buf {command}", message)
        return 1
    return 0


def _plain_letters(error: Any) -> tuple[str, int]:
    """What to print in place of letters that the output's encoding lacks, and where to go on."""
    letters = error.object[error.start : error.end].translate(_PLAIN_LETTERS)
    return letters.encode("ascii", "backslashreplace").decode(), error.end


def _complain(program: str, message: str) -> None:
    one_line = " ".join(message.split())
    print(f"{program}: error: {printable(one_line)}", file=sys.stderr)


# The subcommands


def _demo(**options: int) -> None:
    hub.demo(**options)


def _table(recording: bool = False, replay: bool = False, steps: int | None = None) -> None:
    if replay:
        print(lab.replay_table(steps=steps, progress=True))
        return
    if recording:
        frames = lab.open_frames(hub.load_recording("masks"))
        if steps:
            frames = frames.first(steps * frames.envs)
    else:
        stream = envs.workload("masks", steps)
        print(f"Capturing {stream.n_envs} envs × {len(stream):,} masks from ViZDoom", file=sys.stderr)
        frames = lab.open_frames(hub.record(stream))
    print(lab.masks_table(frames, progress=True))


def _train(folder: str, **options: Any) -> None:
    print(hub.train(folder=folder, progress=True, **options))
    print(f"Saved in {folder}; read it with sb3buf.hub's load functions and folder={folder!r}")


def _estimate(**options: Any) -> None:
    print(sb3buf.estimate(**options))


def _compare(file: str, codec: list[str] | None = None, max_frames: int | None = None, **options: Any) -> None:
    table = lab.compare(lab.open_frames(file, **options), codec, max_frames, progress=True)
    print(table)
    if not table.sizes:
        raise ValueError("every codec failed")


def _info(file: str, check: bool = False) -> None:
    loaded = info.load_if_ours(file)
    print(info.describe(file, loaded, verified=not check), flush=True)
    if check:
        faults, verdict = info.check(file, loaded)
        if faults:
            print("", *faults, sep="\n", flush=True)
            raise ValueError(verdict)
        print(f"\n{verdict}")


def _notebooks(folder: str) -> None:
    written, kept = write_course(folder)
    noun = "file" if len(written) == 1 else "files"
    print(f"Wrote {len(written)} {noun} to {folder}")
    if kept:
        print("Kept your own version of these; delete one and run this again to get ours:", *kept, sep="\n  ")
    print("To begin, run `jupyter lab` in that folder, and open notebooks/01_capture.ipynb")


def _warmup() -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "sb3buf cannot save", RuntimeWarning)  # an image's build should stop here
        compile_all()
    print("The kernels are compiled and cached.")


# Parsing


class _Parser(ArgumentParser):
    """A parser whose errors take one line, and whose counts may be written as people write them."""

    def error(self, message: str) -> NoReturn:
        _complain(self.prog, f"{message} (see {self.prog} --help)")
        raise SystemExit(2)

    def add_count(self, flag: str, help_text: str, least: int = 1) -> None:
        def parse(text: str) -> int:
            try:
                return parse_count(text, least)
            except ValueError as error:
                raise ArgumentTypeError(error) from None

        self.add_argument(flag, type=parse, metavar="N", help=help_text)


def _parse_size(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]+)[xX×]([0-9]+)", text)
    if not match:
        raise ArgumentTypeError(f"{text!r} is not WIDTHxHEIGHT, such as 256x144")
    return int(match[1]), int(match[2])


def _parser() -> _Parser:
    parser = _Parser("sb3buf", description="Lossless compressed buffers for Stable-Baselines3.")
    parser.add_argument("--version", action="version", version=f"sb3buf {sb3buf.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, run: Callable, summary: str) -> _Parser:
        command = commands.add_parser(name, help=summary, description=summary, argument_default=SUPPRESS)
        command.add_argument("--traceback", action="store_true", help="on an error, show Python's traceback")
        command.set_defaults(run=run)
        return command

    demo = add_command("demo", _demo, "Train PPO on Doom masks, and print its reward and its buffer's memory.")
    demo.add_count("--steps", "env steps to train for")
    demo.add_count("--seed", "default: 0", least=0)

    table = add_command("table", _table, "Capture Doom masks, and print their size and speed under each codec.")
    source = table.add_mutually_exclusive_group()
    source.add_argument("--recording", action="store_true", help="use the shipped masks, which needs no ViZDoom")
    source.add_argument("--replay", action="store_true", help="print the table of Atari replay buffers instead")
    table.add_count("--steps", "steps of each of the four envs (default: the whole workload)")

    train = add_command("train", _train, "Train and score an agent on Doom, as the shipped ones were.")
    train.add_argument("agent", metavar="AGENT", help="ppo, dqn or random")
    train.add_argument("env_id", metavar="ENV_ID", help="a stock Doom scenario, such as basic")
    train.add_count("--steps", "env steps (default: as in the shipped runs)")
    train.add_count("--episodes", "episodes that make the score")
    train.add_count("--seed", "default: 0", least=0)
    train.add_argument("--observation", nargs="+", metavar="VIEW", help="any of rgb, mask and depth (default: mask)")
    train.add_argument("--folder", default="sb3buf-runs", help="where to save the run (default: %(default)s)")

    estimate = add_command("estimate", _estimate, "Play briefly, and say whether a full buffer will fit in memory.")
    estimate.add_argument("env", metavar="ENV_ID", help="such as PongNoFrameskip-v4 or sb3buf/basic-v0")
    estimate.add_count("--buffer-size", "transitions in all (default: 1e6)")
    estimate.set_defaults(buffer_size=1_000_000)
    estimate.add_argument("--rollout", action="store_true", help="a rollout buffer, not a replay buffer")
    estimate.add_count("--transitions", "how many to play")
    estimate.add_argument("--codec", dest="compression_method", metavar="NAME", help="default: auto")
    estimate.add_argument("--directory", metavar="DIR", help="keep the frames on disk there, and check its room")
    estimate.add_count("--seed", "default: 0", least=0)

    compare = add_command("compare", _compare, "Print the size and speed of every codec on your frames.")
    compare.add_argument("file", metavar="FILE", help=_FILE_HELP)
    compare.add_argument("--key", help="which array, if there are several")
    compare.add_argument("--axes", help="a letter for each axis, as in ETHWC: episodes or envs, time, height, ...")
    compare.add_argument("--size", type=_parse_size, metavar="WIDTHxHEIGHT", help="use only the images of this size")
    compare.add_argument("--match", metavar="PATTERN", help="use only the files named so, such as 'mask_*'")
    compare.add_argument("--codec", action="append", metavar="NAME", help="try only this codec; may be repeated")
    compare.add_count("--max-frames", "use the first N frames (default: the first 128 MiB)")

    describe = add_command("info", _info, "Describe a file, and check that it is whole.")
    describe.add_argument("file", metavar="FILE", help=_FILE_HELP)
    describe.add_argument("--check", action="store_true", help="also decode everything, and name what cannot be read")

    notebooks = add_command("notebooks", _notebooks, "Write the notebooks, the recipes and the manual to a folder.")
    notebooks.add_argument("folder", metavar="DIR", help="made if it is missing; files that you changed there are kept")

    add_command("warmup", _warmup, "Compile the kernels now, as when you build an image, and not on their first use.")
    return parser


if __name__ == "__main__":
    sys.exit(main())
