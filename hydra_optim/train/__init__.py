"""The image trainer: training, previewing a run, and evaluating a finished one."""
