"""`hydra-optim-train`, from a checkout. Hydra's shell completion looks here for the text @hydra.main."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from hydra_optim.cli import train

if __name__ == "__main__":
    train()
