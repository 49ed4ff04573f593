"""One dataclass an option: its keys, their defaults, their checks and their documentation."""
