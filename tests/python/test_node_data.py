"""A node's data sets: the commands, and files as people save them."""

import io

import pytest
import torch

import ripstop
from federation import write_mnist
from ripstop.cli import main
from ripstop.federated import Source

CLEAN = "id,größe,dose,sick\n7,1.5,1200.25,0\n12,-2,3.5,1\n130,0.125,40,1\n"
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
INPUTS = torch.tensor([[7, 1.5, 1200.25], [12, -2, 3.5], [130, 0.125, 40]])


@pytest.fixture
def node(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("RIPSTOP_HOME", str(tmp_path))

    def node(*arguments, code=0, input=""):
        monkeypatch.setattr("sys.stdin", io.StringIO(input))
        assert main(["node", *map(str, arguments)]) == code
        return "".join(capsys.readouterr())

    return node


def saved(tmp_path, text, encoding="utf-8"):
    (path := tmp_path / "patients.csv").write_bytes(text.encode(encoding))
    return path


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN, "utf-8"),
        (CLEAN.replace("\n", "\r\n"), "utf-8-sig"),
        (CLEAN.replace("\n", "\r").rstrip(), "cp1252"),
        (CLEAN.replace(",", "\t"), "utf-16"),
        (SEMICOLONS, "cp1252"),
        ("sep=;\n" + SEMICOLONS.replace("1200", "1.200"), "utf-8"),
        (SEMICOLONS.replace("1200", "1\u202f200").replace("-", "\u2212"), "utf-8"),
        (CLEAN.replace("1200.25", '"1,200.25"').replace(",0\n", ", 0 \n"), "utf-8"),
        ("Ward 3, March 2024\n\n" + CLEAN.replace("\n", "\n\n,,,\n"), "utf-8"),
        ("Export;;;\n;;;\n" + SEMICOLONS + "Total;-0,375;1243,75;2\nSource: ward 3;;;\n", "utf-8"),
        (CLEAN.replace("\n7,", "\n007,").replace("\n12,", '\n="012",'), "utf-8"),
        ("".join(f",{line},,\n" for line in CLEAN.splitlines()), "utf-8"),
        (CLEAN.replace("dose", '"Dose\n"'), "utf-8"),
    ],
)
def test_a_table_however_saved_gives_the_same_tensors(tmp_path, text, encoding):
    source = Source("csv", saved(tmp_path, text, encoding))
    inputs, targets = source.load().tensors
    torch.testing.assert_close((inputs, targets), (INPUTS, torch.tensor([0, 1, 1])), rtol=0, atol=0)
    assert torch.equal(source.columns(["dose", "größe"]), INPUTS[:, [2, 1]])


def test_a_table_without_a_header_loses_no_row_and_identifiers_keep_their_zeros(tmp_path):
    source = Source("csv", saved(tmp_path, "007;1,5;0\n012;2;1\n"))
    assert source.texts(0) == ["007", "012"]
    assert source.columns([0, 1]).tolist() == [[7, 1.5], [12, 2]]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (CLEAN.replace("3.5", "secret"), "row 3, column 3 is not a number"),
        (CLEAN.replace("1.5", "secret"), "row 2, column 2 is not a number"),
        ("\n" + CLEAN.replace("-2", "NA"), "row 4, column 2 has no value"),
        (CLEAN.replace("40,1", "40"), "row 4, column 4 has no value"),
        (CLEAN.replace("3.5", "3,5"), "row 3, column 5 lies beyond the table's 4 columns"),
        (CLEAN.replace("3.5", '"secret'), "row 3, column 3 opens a quote that is never closed"),
        (
            "a;b\n1.234;0\n2.500;1\n",
            "row 2, column 1 has a mark that may be decimal or part thousands",
        ),
        ("a\n1,5\n2,5\n", "If the comma is a decimal mark"),
        ("a,b\n", "it has a header, but no rows"),
        ("PK\x03\x04secret", "Save a spreadsheet as CSV"),
    ],
)
def test_what_is_unclear_is_named_by_row_and_column_but_not_quoted(tmp_path, text, words):
    with pytest.raises(ripstop.UsageError, match=words) as error:
        Source("csv", saved(tmp_path, text)).load()
    assert "secret" not in str(error.value)
    assert "patients" not in str(error.value)


def test_add_shows_what_it_understood_and_takes_corrections(tmp_path, node):
    path = saved(tmp_path, "Ward 3\nid;dose;note\n007;1.250;fine\n008;2.500;\x1b[2J\n")
    shown = node("add", path, "--tags=a")
    assert "2 rows of 3 columns, with the header in row 2, the delimiter ';'" in shown
    assert "Left out as titles, notes or totals: row 1." in shown
    assert "row 3, column 2 has a mark that may be decimal" in shown
    shown = node("add", path, "--tags=b", "--decimal=,")
    assert ["2", "dose", "whole", "numbers", "1250"] in map(str.split, shown.splitlines())
    assert "already has a data set called b" in node("add", path, "--tags=b", code=1)


def test_data_sets_are_added_by_prompts_or_flags_listed_and_removed(tmp_path, node):
    pixels, labels = write_mnist(tmp_path / "my digits", 12, compressed=True)
    assert "12 images of 28x28" in node(
        "add", input=f"'{tmp_path}/my digits' \n#MNIST, small\n\n\n"
    )
    node("add", saved(tmp_path, CLEAN), "--tags", "ward,2024", "--as", "patients")
    rows = [line.split()[:4] for line in node("list").splitlines()[1:]]
    assert rows == [
        ["#MNIST", "mnist", "12x1x28x28", "#MNIST,small"],
        ["patients", "csv", "3x4", "ward,2024"],
    ]
    node("remove", "patients")
    assert "patients" not in node("list")
    assert (tmp_path / "patients.csv").exists()
    images, targets = Source("mnist", tmp_path / "my digits").load().tensors
    assert torch.equal(images[:, 0], pixels / 255)
    assert torch.equal(targets, labels.long())

    assert "no data set called x" in node("remove", "x", code=1)
    assert "does not exist" in node("add", tmp_path / "nowhere", "--tags=a", code=1)
    assert "has no images" in node("add", tmp_path, "--tags=a", code=1)
    assert "only for CSV" in node("add", tmp_path, "--tags=a", "--decimal=,", code=1)
    assert "the input ended" in node("add", code=1)
    assert "cannot be a name" in node("--name=../x", "list", code=1)
    (tmp_path / "my digits/train-labels-idx1-ubyte.gz").write_bytes(b"\x1f\x8b\x08")
    assert "cut off" in node("add", tmp_path / "my digits", "--tags=a", code=1)
