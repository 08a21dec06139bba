"""Batches on a CUDA device: decoded there from a mirror of the store, or on the host into pinned memory.

Only ``_decoder`` and what it imports need numba-cuda. See docs/gpu.md.
"""
