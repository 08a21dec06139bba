"""Shipped recordings, scores, curves and models, and the code that makes them."""

from sb3buf.hub._agents import build_model
from sb3buf.hub._demo import demo
from sb3buf.hub._evaluate import evaluate
from sb3buf.hub._files import data_folder
from sb3buf.hub._models import load_model
from sb3buf.hub._names import AGENTS, TASKS
from sb3buf.hub._recordings import RECORDINGS, load_recording, record
from sb3buf.hub._results import Curve, load_curves, load_scores
from sb3buf.hub._train import Run, train

__all__ = [
    "AGENTS",
    "RECORDINGS",
    "TASKS",
    "Curve",
    "Run",
    "build_model",
    "data_folder",
    "demo",
    "evaluate",
    "load_curves",
    "load_model",
    "load_recording",
    "load_scores",
    "record",
    "train",
]
