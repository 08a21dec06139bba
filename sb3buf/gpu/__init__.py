"""``decode_on="gpu"``: batches that are decoded on a CUDA device, from a mirror of the store.

Only ``_decoder`` and what it imports need numba-cuda. See docs/gpu.md.
"""
