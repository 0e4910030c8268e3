"""The Markdown pages against the product: their code runs, and what they name exists."""

import argparse
import ast
import contextlib
import os
import re
import runpy
import shlex
import sys
from dataclasses import dataclass, field
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from urllib.parse import unquote, urlsplit

import datasets
import huggingface_hub
import pytest
import torch.distributed as dist

from federation import Home, write_mnist
from harness import RIPSTOP, SCRIPTS, ripstop_command
from pages import PAGES, ROOT, anchors, blocks, links, spans
from ripstop import cli

# Python blocks. Each runs as a script of its own, after its page's prelude.


def names(function):
    return f"import docs_names\nglobals().update(docs_names.{function}())"


def block_with(page, text):
    found = [block for block in blocks(page, "python") if text in block.code]
    assert len(found) == 1, f"{len(found)} blocks of {page} have {text!r}"
    return found[0]


def first_plan():
    """The imports and the class of the block on which later federated ones build."""
    statements = ast.parse(block_with("docs/federated.md", "class Linear").code).body
    kinds = ast.Import | ast.ImportFrom | ast.ClassDef
    return "\n".join(ast.unparse(each) for each in statements if isinstance(each, kinds))


@dataclass(frozen=True)
class Way:
    """How a block runs. By default that is as it stands, in pytest's process."""

    prelude: str | None = None  # In place of its page's.
    swaps: dict = field(default_factory=dict)
    then: str = ""  # Uses what the block has defined, or checks what it has done.
    fixtures: tuple = ()
    command: tuple = ()  # Starts the script.


PRELUDES = {
    "README.md": "",
    "docs/data.md": names("data"),
    "docs/guide.md": names("guide"),
    "docs/models.md": names("models"),
    "docs/stages.md": names("stages"),
}
FEDERATED_PAGES = ("docs/federated.md", "docs/privacy.md")
# By page, and by a piece of the block's text.
WAYS = {
    ("docs/backend.md", "init_process_group"): Way(
        prelude="",
        fixtures=("one_rank",),
        then="dist.barrier()\nassert dist.get_backend() == 'ripstop'",
    ),
    ("docs/data.md", "class Lines"): Way(swaps={"max_steps=10_000": "max_steps=5"}),
    ("docs/data.md", "load_dataset"): Way(
        prelude=names("hugging_face_data"), swaps={"max_steps=1000": "max_steps=2"}
    ),
    ("docs/federated.md", "class Linear"): Way(
        prelude="",
        fixtures=("researcher",),
        then="assert [len(each.replies) for each in experiment.history] == [3, 3, 3]",
    ),
    ("docs/federated.md", "class Largest"): Way(
        fixtures=("researcher",),
        then="experiment = federated.Experiment(Linear, tags='clothes', aggregator=Largest())\n"
        "assert len(experiment.run(rounds=1)[0].replies) == 3",
    ),
    ("docs/federated.md", "federated.simulate"): Way(
        fixtures=("clothes",),
        swaps={"/usr/share/datasets/fashion-mnist": "clothes"},
        then="assert [len(each.replies) for each in experiment.history] == [10] * 5",
    ),
    ("docs/guide.md", "DistributedDataParallel"): Way(
        fixtures=("one_rank",), then="assert saved == list(range(1, 11))"
    ),
    ("docs/guide.md", "class Tracker"): Way(
        then="trainer = ripstop.Trainer(model, optimizer, F.cross_entropy, monitors=[Tracker()])\n"
        "trainer.fit(train_set, batch_size=4)\n"
        "assert logged == [0, 1, 2]"
    ),
    ("docs/horovod-tensorflow.md", "disable_v2_behavior"): Way(
        prelude="",
        command=(sys.executable,),
        then="assert tf.Session().run(tf.constant(2) + 1) == 3",
    ),
    ("docs/launch.md", "horovod.run"): Way(
        prelude="import os\ndef train(rate): return int(os.environ['HOROVOD_RANK']), rate",
        command=(sys.executable, "-m", "ripstop.compat"),
        then="assert results == [(rank, 0.01) for rank in range(4)]",
    ),
    ("docs/models.md", "get_peft_model"): Way(prelude=names("hugging_face_model")),
    ("docs/models.md", "def step_fn"): Way(
        then="assert [o.state_dict()['state'][0]['step'] for o in optimizers] == [5, 5]"
    ),
    ("docs/models.md", "ripstop.Metric"): Way(
        then="[row] = trainer.fit(train_set, val_set, batch_size=4)\n"
        "assert row['val_accuracy'] < row['val_top5'] <= 1\n"
        "assert trainer.best.value == row['val_f1'] < 1"
    ),
    ("docs/privacy.md", "dp_args"): Way(
        fixtures=("researcher",),
        then="assert [r.epsilon > 0 for r in experiment.history[0].replies.values()] == [True] * 3",
    ),
    ("docs/stages.md", "stages=2"): Way(command=(RIPSTOP, "run", "-n", "2")),
    ("docs/stages.md", "load_weights"): Way(
        prelude=names("pretrained"),
        then="assert not any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))",
    ),
}
# Blocks that are only compiled, with the same keys, and each with the reason.
NOT_RUN = {}


def entry_for(block, table, default=None):
    keys = [(page, text) for page, text in table if page == block.page and text in block.code]
    assert len(keys) <= 1, f"{block} has several entries: {keys}"
    return table[keys[0]] if keys else default


def script_for(block, way):
    prelude = way.prelude
    if prelude is None:
        federated = block.page in FEDERATED_PAGES
        prelude = first_plan() if federated else PRELUDES.get(block.page, names("common"))
    code = block.code
    for old, new in way.swaps.items():
        assert old in code, f"{block} no longer has {old!r}"
        code = code.replace(old, new)
    trainers = re.findall(r"^(?:\w+ = )?(\w+)\.fit\(", code, re.MULTILINE)
    steps = re.findall(r"^for (\w+) in \w+\.steps\(", code, re.MULTILINE)
    checks = [f"assert {name}.history" for name in trainers]
    checks += [f"assert {name}.is_last" for name in steps]
    return "\n".join([prelude, code, *checks, way.then, "print('the block has ended')\n"])


def python_blocks():
    for block in (block for page in PAGES for block in blocks(page, "python", "py")):
        shares_hub = "researcher" in entry_for(block, WAYS, Way()).fixtures
        marks = [pytest.mark.xdist_group("docs")] if shares_hub else []
        yield pytest.param(block, id=str(block), marks=marks)


@pytest.fixture
def offline(in_process, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", Path("cache").absolute())


@pytest.fixture
def one_rank(monkeypatch):
    """What torchrun would provide."""
    alone = partial(dist.init_process_group, store=dist.HashStore(), rank=0, world_size=1)
    monkeypatch.setattr(dist, "init_process_group", alone)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    yield
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.fixture
def clothes(tmp_path):
    write_mnist(tmp_path / "clothes", 4000)


@pytest.fixture(scope="module")
def federation(tmp_path_factory):
    with contextlib.closing(Home(tmp_path_factory.mktemp("home"))) as home:
        home.start_hub()
        for node, samples in {"a": 70, "b": 50, "c": 40}.items():
            write_mnist(home.path / node, samples)
            home.run("node", "--name", node, "add", home.path / node, "--tags", "clothes")
            home.start_node(node)
        yield home


@pytest.fixture
def researcher(federation):
    with federation.in_use():
        yield


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("block", list(python_blocks()))
def test_python_runs(block, request, offline, launch, tmp_path, capsys):
    compile(block.code, str(block), "exec")
    if reason := entry_for(block, NOT_RUN):
        pytest.skip(reason)
    way, script = entry_for(block, WAYS, Way()), tmp_path / "block.py"
    script.write_text(script_for(block, way))
    for fixture in way.fixtures:
        request.getfixturevalue(fixture)
    if way.command:
        paths = os.pathsep.join(filter(None, [str(SCRIPTS), os.environ.get("PYTHONPATH")]))
        variables = {"PYTHONPATH": paths, "RIPSTOP_DEVICES": "cpu", "RIPSTOP_HOME": str(tmp_path)}
        output = launch.start(*way.command, script, **variables).finish().stdout
    else:
        runpy.run_path(str(script), run_name="__main__")
        output = capsys.readouterr().out
    assert "the block has ended" in output


def test_each_special_way_is_for_one_block():
    found = [block_with(page, text) for page, text in (*WAYS, *NOT_RUN)]
    assert len(set(found)) == len(found)
    assert {*PRELUDES, *FEDERATED_PAGES} <= {*PAGES}


# Commands


def commands_in(text):
    """The words of each simple command, also of those that Slurm is given to run."""
    for line in text.replace("\\\n", " ").splitlines():
        lexer = shlex.shlex(line, posix=True, punctuation_chars="&|;")
        lexer.whitespace_split = True
        commands = [[]]
        for word in lexer:
            if set(word) <= set("&|;"):
                commands.append([])
            elif commands[-1] or not re.match(r"\w+=", word):
                commands[-1].append(word)
        for words in filter(None, commands):
            yield words
            if words[0] == "sbatch" and "--wrap" in words:
                yield from commands_in(words[words.index("--wrap") + 1])
            elif words[0] == "srun" and "ripstop" in words:
                yield words[words.index("ripstop") :]


def shell_commands(page):
    found = blocks(page, "sh", "bash", "shell")
    return [(block, words) for block in found for words in commands_in(block.code)]


def all_commands(page):
    """Those in blocks, and whatever stands between backticks, which may have placeholders."""
    return [words for _, words in shell_commands(page)] + [span.split() for span in spans(page)]


class Parsed(Exception):
    pass


@pytest.mark.parametrize(
    "arguments",
    [
        pytest.param(words[1:], id=f"{block}:{' '.join(words[1:3])}")
        for page in PAGES
        for block, words in shell_commands(page)
        if Path(words[0]).name == "ripstop"
    ],
)
def test_ripstop_command_is_understood(arguments, monkeypatch, capsys):
    if arguments[:1] == ["fedbiomed_run"] and arguments[1:2] != ["node"]:  # No parser sees these.
        assert " ".join(arguments[:2]) in ripstop_command("fedbiomed_run", "--help").stdout
        return
    parse = argparse.ArgumentParser.parse_args

    def parse_only(parser, words):
        raise Parsed(parse(parser, words))

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_only)
    with pytest.raises((Parsed, SystemExit)) as end:
        cli.main(arguments)
    assert end.type is Parsed or end.value.code == 0, capsys.readouterr().err


def parsers_under(parser):
    actions = (a for a in parser._actions if isinstance(a, argparse._SubParsersAction))
    return {name: sub for action in actions for name, sub in action.choices.items()}


def flags_of(parser):
    return set(parser._option_string_actions).union(*map(flags_of, parsers_under(parser).values()))


def flags_among(words):
    return set(re.findall(r"(?<![\w-])--[a-z][\w-]*", " ".join(words)))


def flags_in_source(path):
    return set(re.findall(r'"(--[\w-]+)"', path.read_text()))


@pytest.mark.parametrize("page", PAGES)
def test_commands_in_the_text_exist(page):
    root, unknown = cli._parser(), []
    for words in (span.split() for span in spans(page) if span.startswith("ripstop ")):
        parser, rest = root, words[1:]
        while rest and parsers_under(parser) and re.fullmatch(r"[a-z_]+", rest[0]):
            if rest[0] not in parsers_under(parser):
                unknown.append(" ".join(words))
                break
            parser = parsers_under(parser)[rest.pop(0)]
        unknown += flags_among(rest) - flags_of(parser)
    assert not unknown


OTHER_PROGRAMS_FLAGS = {"--config-file", "--cpus-per-task", "--no-kill"}


@pytest.mark.parametrize("page", PAGES)
def test_flags_on_their_own_exist(page):
    known = flags_of(cli._parser()) | OTHER_PROGRAMS_FLAGS
    for folder in ("benchmarks", "examples", "scripts", "tests"):
        known = known.union(*map(flags_in_source, (ROOT / folder).rglob("*.py")))
    assert not flags_among(span for span in spans(page) if span.startswith("--")) - known


@pytest.mark.parametrize("page", PAGES)
def test_make_has_the_targets(page):
    rules = re.findall(r"^([\w% -]+):(?!=)", (ROOT / "Makefile").read_text(), re.MULTILINE)
    given = [word for words in all_commands(page) if words[:1] == ["make"] for word in words[1:]]
    named = {word for word in given if re.fullmatch(r"[a-z][\w-]*", word)}
    targets = [target.replace("%", "*") for rule in rules for target in rule.split()]
    assert not [name for name in named if not any(fnmatch(name, each) for each in targets)]


# Links and paths


@pytest.mark.parametrize("page", PAGES)
def test_files_exist_and_scripts_take_their_flags(page):
    folders = ("benchmarks", "docs", "examples", "include", "python", "scripts", "src", "tests")
    wrong = []
    for words in all_commands(page):
        for index, word in enumerate(words):
            if "/" not in word or word.partition("/")[0] not in folders:
                continue
            if not any(ROOT.glob(word.partition("::")[0].rstrip("/"))):
                wrong.append(word)
            elif word.endswith(".py") and word.startswith(("benchmarks/", "examples/")):
                flags = flags_among(words[index + 1 :])
                wrong += [f"{word} {flag}" for flag in flags - flags_in_source(ROOT / word)]
    assert not wrong


def target_of(page, link):
    """A path from the root, and an anchor."""
    parts = urlsplit(link)
    path = Path(page).parent / unquote(parts.path) if parts.path else page
    return os.path.normpath(path), unquote(parts.fragment)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    def resolves(link):
        path, anchor = target_of(page, link)
        return anchor in anchors(path) if anchor and path in PAGES else (ROOT / path).exists()

    assert not [link for link in links(page) if not urlsplit(link).scheme and not resolves(link)]


def test_the_readme_leads_to_every_page():
    reached = {target_of("README.md", link)[0] for link in links("README.md")}
    assert not {page for page in PAGES if page.startswith("docs/")} - reached
