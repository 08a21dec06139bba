from sb3buf.lab.text import parse_count as parse_count  # GOES
