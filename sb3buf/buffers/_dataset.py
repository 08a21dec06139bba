"""The pickles of release 0.1 name their dataset as ``sb3buf.buffers._dataset.Windows``."""

from sb3buf.buffers.dataset import Windows as Windows
