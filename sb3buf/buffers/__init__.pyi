import sb3buf.storage.report

from .recording import EnvRecorder as EnvRecorder
from .recording import VectorRecorder as VectorRecorder
from .sb3.algorithms import MemoryCallback as MemoryCallback
from .sb3.algorithms import compress as compress
from .sb3.algorithms import compressed as compressed
from .sb3.contrib import CompressedMaskableDictRolloutBuffer as CompressedMaskableDictRolloutBuffer
from .sb3.contrib import CompressedMaskableRolloutBuffer as CompressedMaskableRolloutBuffer
from .sb3.contrib import CompressedRecurrentDictRolloutBuffer as CompressedRecurrentDictRolloutBuffer
from .sb3.contrib import CompressedRecurrentRolloutBuffer as CompressedRecurrentRolloutBuffer
from .sb3.dqn import PrioritizedDQN as PrioritizedDQN
from .sb3.filling import fill_replay as fill_replay
from .sb3.her import CompressedHerReplayBuffer as CompressedHerReplayBuffer
from .sb3.prioritized import CompressedPrioritizedDictReplayBuffer as CompressedPrioritizedDictReplayBuffer
from .sb3.prioritized import CompressedPrioritizedReplayBuffer as CompressedPrioritizedReplayBuffer
from .sb3.recorder import VecRecorder as VecRecorder
from .sb3.replay import CompressedDictReplayBuffer as CompressedDictReplayBuffer
from .sb3.replay import CompressedReplayBuffer as CompressedReplayBuffer
from .sb3.rollout import CompressedDictRolloutBuffer as CompressedDictRolloutBuffer
from .sb3.rollout import CompressedRolloutBuffer as CompressedRolloutBuffer
from .spaces import space_from_example as space_from_example
from .trajectory import TrajectoryBuffer as TrajectoryBuffer

# Type checkers read this file alone, and lazy_loader takes only imports from within the package.
MemoryReport = sb3buf.storage.report.MemoryReport
_LAZY: list[str]
