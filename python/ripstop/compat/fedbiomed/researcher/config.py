"""Version 6's settings."""

from ripstop.compat.fedbiomed.researcher.environ import environ


class _Config:
    vars = environ

    @property
    def root(self) -> str:
        return environ["ROOT_DIR"]


config = _Config()
