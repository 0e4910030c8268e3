"""Version 3.4's settings. The folders lie under RIPSTOP_HOME, and are made when asked for."""

from collections.abc import Iterator, Mapping

from ripstop import runs

_FOLDERS = {
    "ROOT_DIR": ".",
    "VAR_DIR": "var",
    "TMP_DIR": "var/tmp",
    "EXPERIMENTS_DIR": "var/experiments",
    "TENSORBOARD_RESULTS_DIR": "runs",
}


class _Folders(Mapping[str, str]):
    def __getitem__(self, name: str) -> str:
        folder = runs.home().absolute() / "fedbiomed" / _FOLDERS[name]
        folder.mkdir(parents=True, exist_ok=True)
        return str(folder)

    def __iter__(self) -> Iterator[str]:
        return iter(_FOLDERS)

    def __len__(self) -> int:
        return len(_FOLDERS)

    def __repr__(self) -> str:
        return repr(dict(self))


environ = _Folders()
