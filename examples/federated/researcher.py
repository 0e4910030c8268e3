"""The researcher's side, as a Fed-BioMed 3.4 notebook has it. run.py starts it.

python -m ripstop.compat examples/federated/researcher.py
"""

from pathlib import Path

from fedbiomed.researcher.aggregators.fedavg import FedAverage
from fedbiomed.researcher.experiment import Experiment

experiment = Experiment(
    tags=["#MNIST", "#dataset"],
    model_path=str(Path(__file__).with_name("plan.py")),
    model_class="CnnPlan",
    model_args={"use_gpu": True},
    training_args={"batch_size": 48, "lr": 1e-3, "epochs": 1, "batch_maxnum": 100},
    round_limit=2,
    aggregator=FedAverage(),
    tensorboard=True,
)
experiment.run()

for reply in experiment.training_replies()[1].data():
    print(f"{reply['node_id']} trained for {reply['timing']['rtime_training']:.1f} s in round 2")
print(f"The model is {experiment.aggregated_params()[1]['params_path']}")
print(f"For the curves: ripstop report {experiment.experimentation_path()}")
