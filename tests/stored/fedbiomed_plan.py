import torch
from fedbiomed.common.torchnn import TorchTrainingPlan


class Line(TorchTrainingPlan):
    def __init__(self, model_args):
        super().__init__()
        self.line = torch.nn.Linear(3, 2)

    def training_data(self, batch_size):
        data = torch.utils.data.TensorDataset(torch.ones(8, 3), torch.zeros(8, dtype=torch.int64))
        return torch.utils.data.DataLoader(data, batch_size)

    def training_step(self, data, target):
        return torch.nn.functional.cross_entropy(self.line(data), target)
