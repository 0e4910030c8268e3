"""SCAFFOLD, which the hub carries out."""

from ripstop.compat.fedbiomed.researcher.aggregators.aggregator import Aggregator
from ripstop.errors import real_number


class Scaffold(Aggregator):
    aggregator_name = "Scaffold"

    def __init__(self, server_lr: float = 1.0, fds: object = None) -> None:
        """The experiment's own nodes take the place of `fds`."""
        super().__init__()
        self.server_lr = real_number("server_lr", server_lr, 0)
