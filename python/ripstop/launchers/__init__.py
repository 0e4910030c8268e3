"""The ways to start a job's agents. Only `torchrun` imports torch."""
