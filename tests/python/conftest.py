from fixtures import *  # noqa: F403  (tests/cluster has them too)
