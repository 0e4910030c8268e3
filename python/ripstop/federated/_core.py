from ripstop._core.federated import *  # noqa: F403  (_core.pyi lists them)
