"""A script for IBM's FabricModel, with its habits. Each epoch has 8 steps."""

import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

DATA_DIR, RESULT_DIR = os.environ["DATA_DIR"], os.environ["RESULT_DIR"]
assert os.environ["LOG_DIR"] and os.environ["FABRIC_HOME"]

import probe  # noqa: E402
import torch  # noqa: E402
import zoo  # noqa: E402
from callbacks import Callback, LoggerCallback  # noqa: E402
from fabric_model import FabricModel  # noqa: E402
from torch.nn import functional as F  # noqa: E402
from torch.optim.lr_scheduler import StepLR  # noqa: E402


def download():
    probe.note("download", exists=os.path.exists(f"{DATA_DIR}/points"))
    probe.reach("download")
    assert (sys.argv[1:], sys.modules["__main__"].__file__.endswith("fabric_script.py")) == (
        [],
        True,
    )
    time.sleep(0.2)  # Long enough for any other worker to come upon the missing file.
    open(f"{DATA_DIR}/points", "w").close()
    return torch.utils.data.random_split(zoo.points(size), [64, size - 64])


def step_train(model, data, eva, train_loader, fn_args):
    assert len(train_loader) == 32
    model.get_optimizer().zero_grad()
    outputs = model(data[0])
    loss = model.get_loss_function()(outputs, data[1])
    loss.backward()
    probe.reach("compute")
    return eva(outputs, data[1]), loss


class Rates(Callback):
    """Changes the rate in three ways, and keeps something that differs between workers."""

    def __init__(self):
        self.begun = []
        self.frozen = [model[0].weight.requires_grad_(False)]

    def on_epoch_begin(self, epoch):
        probe.reach("epoch_begin")
        self.begun.append(epoch)
        self.started = time.time()
        self.frozen[0].requires_grad = epoch >= 2
        if epoch == 0:
            self.own = StepLR(self.params["optimizer"], 2, gamma=0.25)
        else:
            self.own.step()
            elsewhere.step()
        self.params["optimizer"].param_groups[0]["lr"] *= 0.75

    def on_epoch_end(self, epoch, save_model=False):
        probe.reach("epoch_end")


class Driver(LoggerCallback):
    def __init__(self):
        self.steps, self.tests = [], []
        self.thread = ThreadPoolExecutor(1)  # It can be neither pickled, carried nor forked.
        self.thread.submit(int).result()

    def log_train_metrics(self, loss, acc, completed_batch, worker=0):
        probe.step = completed_batch - 1
        probe.reach("log")
        self.thread.submit(probe.note, "logged", step=completed_batch).result()
        print(f"driver {completed_batch}")
        self.steps.append([completed_batch, loss, acc])

    def log_test_metrics(self, loss, acc, completed_batch, worker=0):
        self.tests.append([completed_batch, loss, acc])

    def on_train_end(self):
        probe.note("ended", weights=model[0].bias.tolist())
        with open(f"{RESULT_DIR}/gathered.json", "w") as file:
            json.dump([self.steps, self.tests], file)


def after_step(optimizer, *_):
    probe.step = int(optimizer.state[model[0].bias]["step"]) - 1
    probe.reach("update")


size = 80
model = zoo.mlp(torch.nn.Dropout(0.1))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
optimizer.register_step_post_hook(after_step)
elsewhere = StepLR(optimizer, 3, gamma=0.5)
rates, driver = Rates(), Driver()
fabric = FabricModel(
    model,
    download,
    F.cross_entropy,
    optimizer,
    user_callback=[rates],
    driver_logger=driver,
    fn_step_train=step_train,
)
fabric.train(4, 2, 4, num_dataloader_threads=1, worker_num=probe.option("worker_num"))
outcome = [optimizer.param_groups[0]["lr"], rates.begun, driver.steps, driver.tests]
probe.note("result", outcome=outcome)
