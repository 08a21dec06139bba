"""Shipped recordings, scores, curves and models, and the code that makes them."""

from sb3buf.hub._agents import build_model, load_model
from sb3buf.hub._catalogue import AGENTS, TASKS, data_folder
from sb3buf.hub._recordings import RECORDINGS, load_recording, record
from sb3buf.hub._results import Curve, load_curves, load_scores
from sb3buf.hub._train import Run, demo, evaluate, train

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
