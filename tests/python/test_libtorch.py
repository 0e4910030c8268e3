"""C++ programs that `make libtorch` has built against the installed package."""

import re
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from federation import write_mnist
from harness import assert_same_bits
from ripstop import _core

BUILD = Path(__file__).parents[2] / "build" / "libtorch"
CASES, EXAMPLE = BUILD / "cases", BUILD / "example" / "fashion_mnist"
OPTIMIZERS = ("sgd", "adam", "adamw", "adagrad", "rmsprop")


@pytest.fixture
def undisturbed(run_once):
    return run_once("libtorch", CASES, workers=1, flags=["--threads=1"])


def assert_same_results(run, undisturbed):
    for name in OPTIMIZERS:
        own, expected = (load_file(r.dir / f"{name}.safetensors") for r in (run, undisturbed))
        assert_same_bits(own, expected, name)
        assert own["tally"][0] == 12


def alone(folder, *arguments, **variables):
    variables = {"RIPSTOP_DIR": str(folder / "run")} | variables
    return subprocess.run(
        [CASES, *arguments], cwd=folder, env=variables, capture_output=True, text=True, timeout=60
    )


def test_the_gradient_is_that_of_the_whole_batch_in_plain_pytorch(undisturbed):
    model = torch.nn.Linear(3, 2)
    torch.nn.init.zeros_(model.weight), torch.nn.init.zeros_(model.bias)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for rows in torch.arange(62).split(12):
        inputs = rows[:, None] * torch.arange(1, 4) % 7 / 4
        targets = (rows % 2).masked_fill(inputs[:, 0] > 0.6, -100)
        optimizer.zero_grad()
        if (targets >= 0).any():
            torch.nn.functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
    torch.testing.assert_close(load_file(undisturbed.dir / "plain.safetensors"), model.state_dict())


@pytest.mark.parametrize("workers", [1, 2])
def test_each_optimizer_gives_the_same_bits_after_a_kill(start, undisturbed, workers):
    run = start(CASES, workers=workers, flags=["--threads=1"], arguments=["kill"]).finish()
    assert run.causes() == ["died"] * len(OPTIMIZERS)
    assert_same_results(run, undisturbed)


def test_without_the_launcher_sigterm_saves_and_only_the_same_program_resumes(tmp_path):
    (whole := tmp_path / "whole").mkdir()
    assert alone(whole).returncode == 0
    assert alone(tmp_path, "term").returncode == 3
    refused = alone(tmp_path, "wider")
    assert refused.returncode == 1 and "lacks model.0.bias" in refused.stderr
    resumed = alone(tmp_path)
    assert resumed.returncode == 0 and "resuming at step 6" in resumed.stderr
    for name in OPTIMIZERS:
        assert_same_bits(*(load_file(f / "run" / f"{name}.safetensors") for f in (tmp_path, whole)))


@pytest.mark.parametrize(
    ("fault", "words"), [("throw", "a bad sample"), ("lbfgs", "carries SGD, Adam, AdamW")]
)
def test_an_exception_ends_the_job_with_its_message(start, fault, words):
    assert words in start(CASES, workers=2, arguments=[fault]).finish(1).stderr


def test_the_manuals_program_trains(start):
    run = start(CASES, workers=2, arguments=["manual"]).finish()
    assert run.steps() == [0, 1, 2, 3] and run.weights()["weight"].shape == (10, 784)


def test_a_program_of_another_release_says_so(tmp_path):
    done = alone(tmp_path, RIPSTOP_LINK="1")
    assert done.returncode == 1 and "Build it against the same release" in done.stderr


def test_the_example_gives_the_same_bits_on_one_and_two_workers_and_after_a_kill(start, tmp_path):
    write_mnist(tmp_path / "data", 6000, compressed=True)
    options = {"flags": ["--threads=1"], "arguments": [tmp_path / "data"]}
    one, two = (start(EXAMPLE, workers=n, **options).finish() for n in (1, 2))
    killed = start(EXAMPLE, workers=2, **options)
    killed.kill_a_worker()
    assert killed.finish().causes() == ["died"]
    assert 2 in {event["workers"] for event in two.events("step")}
    for run in (two, killed):
        assert_same_bits(run.weights(), one.weights())
        assert run.stdout == one.stdout and re.fullmatch(r"test accuracy [\d.]+%\n", run.stdout)


def test_the_core_links_no_pytorch():
    libraries = subprocess.check_output(["ldd", _core.__file__], text=True)
    assert "libc.so" in libraries and not re.search("torch|c10|cuda", libraries)
