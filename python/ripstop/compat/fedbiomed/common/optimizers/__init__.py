from ripstop.compat.fedbiomed.common.optimizers.optimizer import Optimizer

__all__ = ["Optimizer"]
