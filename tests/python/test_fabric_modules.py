"""The modules around FabricModel: their names, ps.conf and the log files."""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import optim

import ripstop
from ripstop.compat.fabric import conf, parameters
from ripstop.compat.fabric.logs import ELog, EMetrics

pytestmark = pytest.mark.usefixtures("in_process", "fabric_environment")

CLEAN = "batch_size=32\nepoch=3\noptimizer=Adam\nbase_lr=0.002\ntrain_data=/data/café #1\n"


@pytest.fixture
def write_conf(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    return (tmp_path / "ps.conf").write_text


def test_the_old_names_import_and_the_users_own_files_win(tmp_path):
    (tmp_path / "elog.py").write_text("ELog = 'mine'")
    (tmp_path / "train.conf").write_text("epochs=7")
    (tmp_path / "ps.conf").write_text("epochs=1")
    (tmp_path / "helper.py").write_text("import os\nos.environ['FABRIC_HOME']")
    (tmp_path / "train.py").write_text(
        "import helper, sys, elog, emetrics, callbacks\n"
        "parameters = __import__('pth_parameter' + '_mgr')\n"
        "print(elog.ELog, emetrics.EMetrics.TEST_GROUP, parameters.getEpoch(), sys.argv[1:])"
    )
    for launcher in (["ripstop", "run"], ["ripstop.compat"]):
        command = [sys.executable, "-m", *launcher, tmp_path / "train.py", "--flag"]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        assert result.stdout == "mine test 7 ['--flag']\n", result.stderr


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("cp1252"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: ("\n# a=b\nother=x\nmomentum=\n" + text.replace("\n", " \t\n\n  ")).encode(),
        lambda text: text.replace("=", " =\u00a0").encode(),
        lambda text: re.sub(r"=(\S+).*", r'="\1"  # why', text).encode(),
        lambda text: re.sub(r"=(\S+)", r"='\1'", text).encode(),
        lambda text: re.sub(r"\w+=|Adam", lambda match: match[0].upper(), text).encode(),
        lambda text: text.replace("0.002", "2e-3").replace("32", "32.0").encode(),
    ],
)
def test_a_conf_reads_alike_however_it_was_saved(tmp_path, saved):
    (tmp_path / "ps.conf").write_bytes(saved(CLEAN))
    expected = {"batch_size": 32, "epoch": 3, "optimizer": "Adam", "base_lr": 0.002}
    assert conf.read(tmp_path / "ps.conf") == expected | {"train_data": "/data/café"}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("optimizer=Adamant", "optimizer must be one of.*RMSProp.*'Adamant'"),
        ("base_lr=0,01", "base_lr must be a number.*'0,01'"),
        ("base_lr=nan", "base_lr"),
        ("batch_size=1.5", "batch_size must be a whole number"),
        ("beta1=1", "beta1"),
        ("optimizer=", "optimizer must be"),
        ("batch_size 4", "key=value"),
    ],
)
def test_a_bad_line_is_named_whichever_value_is_asked_for(write_conf, line, message):
    write_conf(f"epoch=1\r\n\r\n{line}\r\n")
    with pytest.raises(ripstop.UsageError, match=rf"ps\.conf, line 3: .*{message}"):
        parameters.getEpoch()


def test_sizes_and_folders(write_conf, tmp_path, monkeypatch):
    with pytest.raises(ripstop.UsageError, match=r"no ps\.conf"):
        parameters.getEpoch()
    monkeypatch.setenv("DATA_DIR", "/everything")
    write_conf("batch_size=8\ntrain_data=.\ntest_data=/b")
    assert (parameters.getTrainBatchSize(), parameters.getTestBatchSize()) == (8, 8)
    getters = parameters.getTrainData, parameters.getTestData, parameters.getValData
    assert [get(False) for get in getters] == [str(tmp_path), "/b", "/everything"]
    assert parameters.getTrainData(True) == [str(tmp_path / "ps.conf")]
    with pytest.raises(ripstop.UsageError, match="has no epoch"):
        parameters.getEpoch()
    write_conf("test_batch_size=5\nval_data=/c")
    assert (parameters.getTestBatchSize(), parameters.getValData(False)) == (5, "/c")


@pytest.mark.parametrize(
    ("name", "kind", "expected"),
    [
        ("GradientDescent", optim.SGD, {"momentum": 0}),
        ("SGD", optim.SGD, {"momentum": 0.5}),
        ("Momentum", optim.SGD, {"momentum": 0.5}),
        ("Adadelta", optim.Adadelta, {"eps": 0.25}),
        ("Adagrad", optim.Adagrad, {"eps": 0.25}),
        ("Adam", optim.Adam, {"betas": (0.6, 0.7), "eps": 0.25}),
        ("RMSProp", optim.RMSprop, {"momentum": 0.5, "eps": 0.25}),
    ],
)
def test_optimizers(write_conf, name, kind, expected):
    write_conf(f"optimizer={name}\nbase_lr=2\nmomentum=.5\nbeta1=.6\nbeta2=.7\nepsilon=.25")
    optimizer = parameters.getOptimizer(torch.nn.Linear(1, 1))
    assert type(optimizer) is kind
    assert optimizer.defaults.items() >= (expected | {"lr": 2}).items()


def test_the_learning_rate_is_a_scheduler_or_none(write_conf):
    optimizer = parameters.getOptimizer(torch.nn.Linear(1, 1))
    scheduler = parameters.getLearningRate(optimizer)
    optimizer.step()
    scheduler.step()
    assert scheduler.get_last_lr() == [0.01 * 0.95]
    write_conf("lr_decay_rate=1")
    assert parameters.getLearningRate(optimizer) is None


def test_emetrics_appends_typed_json(tmp_path, monkeypatch):
    monkeypatch.setenv("LOG_DIR", str(tmp_path))
    monkeypatch.setenv("TRAINING_ID", "job-1")
    for group in (EMetrics.TRAIN_GROUP, EMetrics.TEST_GROUP):
        with EMetrics.open("sub") as metrics:
            metrics.record(group, np.int64(4), {"loss": torch.tensor(0.5), "note": "a\nb"})
    lines = (tmp_path / "sub/evaluation-metrics.txt").read_text().splitlines()
    first, second = map(json.loads, lines)
    assert (first["grouplabel"], second["grouplabel"]) == ("train", "test")
    assert (second["meta"]["training_id"], second["meta"]["rindex"]) == ("job-1", 2)
    assert first["meta"]["time"] > 1e12
    assert first["etimes"].keys() == {"iteration", "time_stamp"}
    assert first["etimes"]["iteration"] == {"type": 2, "value": "4"}
    assert first["values"] == {"loss": {"type": 3, "value": "0.5"}, "note": {"value": "a\nb"}}


def test_elog_writes_lines_where_the_variables_say(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    ELog.open().recordText("hello")
    assert re.fullmatch(r"\[\d{4}-\d\d-\d\d \d\d:\d\d:\d\d] hello\n", Path("stdout").read_text())
    monkeypatch.setenv("JOB_STATE_DIR", "state")
    with ELog.open() as log:
        log.recordTrain("Train", 3, 30, 0.5, 1 / 3, 0)
        log.recordTest("Test", torch.tensor(2), 90, 0)
    assert re.sub(r"\[.*] |\d{13}", "", Path("state/logs/stdout").read_text()) == (
        "Train Timestamp: , Global steps: 30, Iteration: 3, Loss: 0.50000, Accuracy: 0.33333\n"
        "Test Timestamp: , Loss: 2.00000, Accuracy: 90.00000\n"
    )


def test_install_keeps_variables_that_are_set_and_creates_the_others(monkeypatch):
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setenv("DATA_DIR", "/mine")
    ripstop.compat.install()
    assert os.environ["DATA_DIR"] == "/mine"
    assert all(Path(os.environ[name]).is_dir() for name in ("RESULT_DIR", "LOG_DIR", "FABRIC_HOME"))
