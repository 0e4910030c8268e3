"""These tests need root, and the servers that `make test-cluster` installs."""

import sys
from contextlib import closing
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
sys.path += [str(ROOT / "tests" / "python"), str(ROOT / "benchmarks")]

from fixtures import *  # noqa: E402, F403
from namespaces import Network  # noqa: E402


@pytest.fixture
def network():
    with closing(Network(4)) as network:
        yield network
