"""sb3buf against stock Stable-Baselines3 and its peers. Run ``python -m benchmarks --help``."""
