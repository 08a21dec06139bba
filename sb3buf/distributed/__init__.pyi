from ._local_ray import local_ray as local_ray
from .client import PolicyClient as PolicyClient
from .dqn import DQNWithReplay as DQNWithReplay
from .episodes import CompressedEpisodeReplayBuffer as CompressedEpisodeReplayBuffer
from .episodes import CompressedPrioritizedEpisodeReplayBuffer as CompressedPrioritizedEpisodeReplayBuffer
from .ray_env import RayVecEnv as RayVecEnv
from .server import PolicyServer as PolicyServer
