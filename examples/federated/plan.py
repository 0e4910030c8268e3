"""A training plan as Fed-BioMed 3.4 has them. It uses torch, nn and the rest without imports."""

# mypy: disable-error-code="name-defined, misc"
from typing import Any

from fedbiomed.common.torchnn import TorchTrainingPlan


class CnnPlan(TorchTrainingPlan):
    def __init__(self, model_args: dict[str, Any]) -> None:
        super().__init__(model_args)
        self.features = nn.Sequential(
            nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2)
        )
        self.classifier = nn.Sequential(
            *(nn.Dropout(0.25), nn.Flatten(), nn.Linear(9216, 128), nn.ReLU()),
            *(nn.Dropout(0.5), nn.Linear(128, 10)),
        )

    def forward(self, images: Any) -> Any:
        return self.classifier(self.features(images))

    def training_data(self, batch_size: int = 48) -> Any:
        scale = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.286, 0.353)])
        images = datasets.MNIST(self.dataset_path, train=True, download=False, transform=scale)
        return DataLoader(images, batch_size=batch_size, shuffle=True)

    def training_step(self, data: Any, target: Any) -> Any:
        return F.cross_entropy(self(data), target)
