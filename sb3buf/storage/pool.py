from sb3buf.storage.decoder import is_decoded  # noqa: F401  # GOES
