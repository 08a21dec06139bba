"""A program that was written against a release keeps working, and a model that it saved loads."""

import json
from pathlib import Path

import interface
import pytest
import samples
from oracle import assert_same
from safetensors.torch import load_file

import sb3buf

RELEASES = sorted((Path(__file__).parent / "fixtures" / "interfaces").glob("*.json"))
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
# What a buffer's **options took, where a release did not write them out.
OPTIONS = {"compression_method", "compression_kwargs", "decompression_kwargs", "dtypes", "auto_slice", "max_bytes"}


def breaks(old, new):
    """The ways in which a call that fitted the old signature could fail, or mean something else, under the new."""
    now, kinds = {name: (kind, default) for name, kind, default in new}, {kind for _, kind, _ in new}
    order = [name for name, kind, _ in new if kind in POSITIONAL]
    passed_on = any(kind == "VAR_POSITIONAL" for _, kind, _ in old)
    for place, (name, kind, default) in enumerate(old):
        if kind == "VAR_KEYWORD":
            if kind not in kinds and not now.keys() >= OPTIONS:
                yield f"**{name} is gone"
        elif kind == "VAR_POSITIONAL":
            if kind not in kinds and len(order) <= place:
                yield f"*{name} is gone"
        elif name not in now or (kind in POSITIONAL and order[place : place + 1] != [name]):
            yield f"{name} is gone, or has moved"
        elif default is not None and now[name][1] != default:
            yield f"the default of {name} is no longer {default}"
    known = {name for name, _, _ in old}
    for name, kind, default in new:
        if name not in known and default is None and not kind.startswith("VAR") and not passed_on:
            yield f"{name} is new, and has no default"


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_every_name_and_signature_of_a_release_stays(release):
    now, faults = interface.interface(), []
    for name, old in json.loads(release.read_text(encoding="utf-8")).items():
        if name not in now:
            faults.append(f"{name} is gone")
        elif old is not None:
            faults += [f"{name}: {fault}" for fault in breaks(old, now[name] or [])]
    assert not faults


@pytest.mark.parametrize(
    ("changed", "fault"),
    [
        (lambda b, a=1, *, c=2, **options: 0, "a is gone, or has moved"),
        (lambda a, b=1, **options: 0, "c is gone"),
        (lambda a, b=5, *, c=2, **options: 0, "the default of b"),
        (lambda a, b=1, *, c=2, d, **options: 0, "d is new"),
        (lambda a, b=1, *, c=2, max_bytes=None: 0, "**options is gone"),
    ],
)
def test_the_comparison_sees_a_break(changed, fault):
    old = interface.signature(lambda a, b=1, *, c=2, **options: 0)
    assert fault in next(breaks(old, interface.signature(changed)))
    assert not list(breaks(old, interface.signature(lambda a, b=1, c=2, e=3, **options: 0)))


@pytest.mark.filterwarnings("ignore:`n_steps=3` is ignored")
@pytest.mark.parametrize(("name", "path"), samples.stored(samples.MODELS, "model-{}.zip"))
def test_models_that_a_release_saved_load_and_go_on_learning(name, path):
    built = samples.model(name)
    loaded = type(built).load(path, built.env, device="cpu")
    saved = load_file(path.with_suffix(".safetensors"))
    assert_same(dict(sorted(loaded.policy.state_dict().items())), dict(sorted(saved.items())))
    buffer = loaded.learn(16).rollout_buffer if name == "ppo" else loaded.learn(16).replay_buffer
    assert type(buffer) is samples.MODELS[name]
    assert getattr(buffer, "alpha", 0.5) == 0.5 and getattr(loaded, "double_q", True)
    assert "gzip1" in buffer.memory_report().codec and getattr(buffer, "n_steps", 3) == 3


def test_this_release_has_its_record():
    assert sb3buf.__version__ in [path.stem for path in RELEASES]
