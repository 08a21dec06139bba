"""``decode_on="gpu"``: batches that are decoded on a CUDA device, from a mirror of the store. See docs/gpu.md.

A batch starts in ``batches.gather``. A ``DeviceDecoder`` for each store brings its ``Mirror`` up to date and lists a
job for each frame, all of which goes up in one ``Transfer``. Then the kernels of ``_frames.py`` carry the jobs out.

Only the modules whose names start with an underscore need numba-cuda.
"""
