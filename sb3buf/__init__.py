"""Lossless compressed buffers for Stable-Baselines3."""
