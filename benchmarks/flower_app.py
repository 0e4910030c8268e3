"""The Flower app that federated_rounds.py runs, in Flower's own environment.

A node adds its number to each weight. The server runs one round for each turn that it is given.
"""

import socket
import time
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

client = ClientApp()
server = ServerApp()


def train(message: Any, context: Context) -> Any:
    number = context.node_config["number"]
    arrays = [array + number for array in message.content["arrays"].to_numpy_ndarrays()]
    content = {"arrays": ArrayRecord(arrays), "metrics": MetricRecord({"num-examples": number})}
    return Message(RecordDict(content), reply_to=message)


def serve(grid: Any, context: Context) -> None:
    config = context.run_config
    model = [np.zeros(config["numbers"], np.float32) for _ in range(config["tensors"])]
    with socket.socket(socket.AF_UNIX) as link:
        link.connect(config["turns"])
        began = time.perf_counter()

        def take_turn(round: int, arrays: Any) -> None:
            nonlocal began
            seconds = time.perf_counter() - began
            link.sendall(f"{seconds} {next(iter(arrays.values())).numpy()[0]}\n".encode())
            if not link.recv(1):
                raise SystemExit
            began = time.perf_counter()

        nodes = config["nodes"]
        strategy = FedAvg(fraction_evaluate=0, min_train_nodes=nodes, min_available_nodes=nodes)
        strategy.start(grid, ArrayRecord(model), num_rounds=1000, evaluate_fn=take_turn)


client.train()(train)
server.main()(serve)
