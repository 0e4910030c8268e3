from ripstop.compat.fedbiomed.researcher.strategies.default_strategy import DefaultStrategy
from ripstop.compat.fedbiomed.researcher.strategies.strategy import Strategy

__all__ = ["DefaultStrategy", "Strategy"]
