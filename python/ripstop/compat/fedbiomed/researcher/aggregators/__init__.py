from ripstop.compat.fedbiomed.researcher.aggregators.aggregator import Aggregator
from ripstop.compat.fedbiomed.researcher.aggregators.fedavg import FedAverage
from ripstop.compat.fedbiomed.researcher.aggregators.scaffold import Scaffold

__all__ = ["Aggregator", "FedAverage", "Scaffold"]
