"""On a node, what a plan logs stays in the node's log."""

import logging

logger = logging.getLogger("fedbiomed")
logger.addHandler(logging.StreamHandler())
logger.setLevel(logging.INFO)
logger.propagate = False
