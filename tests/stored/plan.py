from torch import nn

from ripstop import federated


class Line(federated.Plan):
    def build_model(self):
        return nn.Linear(3, 2)
