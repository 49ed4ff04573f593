"""Python runs this as a test's child process starts. tests/test_packaging.py runs the installed commands without it.

What torch and timm import lives to the end. Searching it for garbage, above all at exit, takes a third of a short
child's time.
"""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
