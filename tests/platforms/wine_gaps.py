"""Becomes Python's ``sitecustomize`` under Wine 8, which aborts in two calls that Python 3.12 makes."""

import _winapi
import os


def _parent():
    import psutil

    return psutil.Process().ppid()


del _winapi.CopyFile2  # shutil then copies by itself
os.getppid = _parent
