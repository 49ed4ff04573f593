"""The benchmark's parts. Each module's `PARTS` lists functions that take the command's arguments, and print."""
