"""`horovod` and `apex` are names for the user's own code."""

import random
import sys

import pytest

from harness import RIPSTOP

COMPAT = [sys.executable, "-m", "ripstop.compat"]

LIBRARY = """
import importlib.util

def probe():
    try:
        import horovod.common
    except ImportError:
        return [importlib.util.find_spec("horovod") is not None, False]
    return [importlib.util.find_spec("horovod") is not None, True]
"""


@pytest.fixture
def installed(tmp_path):
    """Variables with which Python finds a library that probes for Horovod."""
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "library.py").write_text(LIBRARY)
    (folder / "sitecustomize.py").write_text("import sys; sys.customized = True")
    return {"PYTHONPATH": str(folder)}


@pytest.mark.parametrize(
    "way",
    [[RIPSTOP, "launch"], [RIPSTOP, "run"], COMPAT, [sys.executable]],
    ids=lambda way: way[-1],
)
def test_the_script_and_its_children_get_the_names_and_libraries_do_not(launch, installed, way):
    script = launch.script(f"""
        import multiprocessing
        import library
        if {way == [sys.executable]} and __name__ == "__main__":
            import ripstop
            ripstop.compat.install()

        before = library.probe()
        import horovod.common.exceptions
        from horovod.common.exceptions import HorovodInternalError
        from ripstop.compat.horovod.common import exceptions

        def look():
            same = [horovod.common.exceptions is exceptions]
            same.append(HorovodInternalError is exceptions.HorovodInternalError)
            report(same=same, probes=before + library.probe(), customized=sys.customized)

        if __name__ == "__main__":
            look()
            child = multiprocessing.get_context("spawn").Process(target=look)
            child.start()
            child.join()
    """)
    seen = {"same": [True] * 2, "probes": [False] * 4, "customized": True}
    assert launch.start(*way, script, **installed).finish().reports() == [seen] * 2


def test_an_installed_package_of_the_users_can_get_the_names(launch, installed):
    script = launch.script("import library; report(probe=library.probe())")
    run = launch(script, RIPSTOP_COMPAT_PACKAGES="other, library", **installed)
    assert run.finish().reports() == [{"probe": [True, True]}]
    (package := launch.folder / "site-packages/trainer").mkdir()
    (package / "__init__.py").write_text("import horovod")
    (package / "train.py").write_text("import horovod.common; print(horovod.common.__name__)")
    for way in ([RIPSTOP, "launch"], COMPAT):
        run = launch.start(*way, "-m", "trainer.train", "-m", "x", **installed).finish()
        assert "ripstop.compat.horovod.common" in run.stdout


def test_the_users_own_package_wins_and_a_missing_submodule_is_missing(launch):
    (launch.folder / "apex").mkdir()
    (launch.folder / "apex/__init__.py").touch()
    (launch.folder / "apex/amp.py").write_text("whose = 'mine'")
    script = launch.script("""
        import apex.amp
        try:
            import horovod.spark
        except ModuleNotFoundError as error:
            report(whose=apex.amp.whose, missing=error.name, torch="torch" in sys.modules)
    """)
    run = launch.start(*COMPAT, script).finish()
    assert run.reports() == [{"whose": "mine", "missing": "horovod.spark", "torch": False}]
    assert sorted(path.name for path in run.scratch.iterdir()) == ["stderr", "stdout"]


def test_transformers_does_not_take_the_alias_for_apex(launch):
    script = launch.script("""
        import apex
        from transformers.utils.import_utils import is_apex_available
        report(name=apex.__name__, available=is_apex_available())
    """)
    run = launch.start(*COMPAT, script).finish()
    assert run.reports() == [{"name": "ripstop.compat.apex", "available": False}]


def test_a_module_is_seeded_like_a_script_and_gets_no_folders_that_it_does_not_ask_for(
    launch, installed
):
    (package := launch.folder / "site-packages/trainer").mkdir()
    (package / "__main__.py").write_text(
        "import os, random; print(random.random(), 'RESULT_DIR' in os.environ)"
    )
    run = launch.start(*COMPAT, "-m", "trainer", **installed).finish()
    assert run.stdout.split() == [str(random.Random(0).random()), "False"]
