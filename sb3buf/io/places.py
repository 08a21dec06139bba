# GOES
from sb3buf.io.paths import PathOrFile as Place
from sb3buf.io.paths import full_path, is_path, name_of, partial_beside, sync, when_free
from sb3buf.io.paths import open_to_read as reading
from sb3buf.io.paths import open_to_write as writing

__all__ = ["Place", "full_path", "is_path", "name_of", "partial_beside", "reading", "sync", "when_free", "writing"]
