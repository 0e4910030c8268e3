"""A thousand faults against real jobs. `make soak` runs them."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "python"))

from fixtures import *  # noqa: F403


def pytest_addoption(parser):
    parser.addoption("--soak-seed", type=int, default=0)
    parser.addoption("--soak-faults", type=int, default=250, help="for each kind of job")
