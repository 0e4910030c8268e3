"""Like flower_app.py, with SecAgg+, which Flower offers only through its older interface."""

import socket
import time
from typing import Any

import numpy as np
from flwr.client import NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common import Context, ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.serverapp import ServerApp


class Shift(NumPyClient):  # type: ignore[misc]
    def __init__(self, number: int) -> None:
        self.number = number

    def fit(self, parameters: list[Any], config: Any) -> Any:
        return [array + self.number for array in parameters], self.number, {}


def client_of(context: Context) -> Any:
    return Shift(context.node_config["number"]).to_client()


def serve(grid: Any, context: Context) -> None:
    config = context.run_config
    model = [np.zeros(config["numbers"], np.float32) for _ in range(config["tensors"])]
    with socket.socket(socket.AF_UNIX) as link:
        link.connect(config["turns"])
        began = time.perf_counter()

        def take_turn(round: int, arrays: list[Any], _: Any) -> None:
            nonlocal began
            link.sendall(f"{time.perf_counter() - began} {arrays[0][0]}\n".encode())
            if not link.recv(1):
                raise SystemExit
            began = time.perf_counter()

        nodes = config["nodes"]
        strategy = FedAvg(
            fraction_evaluate=0,
            min_fit_clients=nodes,
            min_available_clients=nodes,
            initial_parameters=ndarrays_to_parameters(model),
            evaluate_fn=take_turn,
        )
        # Its default ranges would clip and blur these weights. They do not bear on its speed.
        secure = SecAggPlusWorkflow(nodes, nodes - 1, max_weight=3.0, clipping_range=32.0)
        DefaultWorkflow(secure)(grid, LegacyContext(context, ServerConfig(1000), strategy))


client = ClientApp(client_of, [secaggplus_mod])
server = ServerApp()
server.main()(serve)
