"""Doom masks, Atari and the measured workloads. Importing this package registers ``sb3buf/<scenario>-v0``.

``__init__.pyi`` lists the names. Each is imported when it is first used, so a process that only plays Doom loads no
torch.
"""

import gymnasium
import lazy_loader

from sb3buf.envs._scenarios import SCENARIOS

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

for _scenario in SCENARIOS:
    gymnasium.register(f"sb3buf/{_scenario}-v0", "sb3buf.envs:DoomEnv", kwargs={"scenario": _scenario})
