"""What is stored: the container file, the checks on stored states, and upgrades of older ones."""
