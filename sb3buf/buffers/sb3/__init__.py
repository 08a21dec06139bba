"""The adapters for Stable-Baselines3, which is first imported here."""
