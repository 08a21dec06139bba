"""The buffers: SB3's in ``sb3/``, and here the TrajectoryBuffer with its recorders, which need neither torch nor SB3.

Users take them all from ``sb3buf`` itself, whose ``__init__.pyi`` says where each is defined.
"""
