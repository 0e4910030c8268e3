"""The parsers that are written in Python, on text that Hypothesis makes up."""

import base64
import contextlib
import gzip
import json
import math
import struct

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from ripstop import values
from ripstop.compat.fabric import conf
from ripstop.errors import RipstopError, UsageError
from ripstop.federated import layouts
from ripstop.federated.discretion import Refusal
from ripstop.hosts.lists import read_host_file

briefly = settings(max_examples=150, deadline=None, database=None, derandomize=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzzed")


def files_of(*words):
    """Mostly the words of the format, in the encodings that editors use; or any bytes."""
    marks = [" ", "\n", "\r\n", "=", ":", "#", '"', "0", "1", "-", "1e999", "²", "\ufeff", "\0"]
    texts = st.lists(st.sampled_from([*words, *marks]) | st.text(max_size=2), max_size=12)
    encodings = st.sampled_from(["utf-8", "utf-16", "utf-16-be"])
    return st.builds(str.encode, texts.map("".join), encodings) | st.binary()


keys = st.none() | st.booleans() | st.integers() | st.text() | st.binary()
plain_values = st.recursive(
    keys | st.floats(allow_nan=False) | st.frozensets(keys),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(keys, inner),
    max_leaves=8,
)


@briefly
@given(plain_values)
def test_a_value_comes_back_as_it_was(value):
    assert values.decode(values.encode(value, "value", {}), {}) == value


TAGS = "tensor sparse array scalar float bytes dtype deque default_dict dict size set other"
tagged = st.recursive(
    st.none() | st.integers(-2, 2) | st.sampled_from(["w", "int", "load", ""]),
    lambda inner: (
        st.lists(inner, max_size=4)
        | st.dictionaries(st.sampled_from(TAGS.split()), inner, max_size=1)
    ),
    max_leaves=6,
)


@briefly
@given(tagged)
@example({"dtype": "load"})
@example({"tensor": ["w", [2**28], False]})
def test_a_damaged_value_is_refused(tree):
    with contextlib.suppress(RipstopError):
        value = values.decode(json.dumps(tree), {"w": torch.zeros(2)})
        assert not callable(value)
        assert not isinstance(value, torch.Tensor) or value.untyped_storage().nbytes() <= 8


@briefly
@given(st.lists(st.integers(-2, 4), max_size=2), st.binary(max_size=8))
@example([9], b"a")
def test_an_inline_tensor_has_only_the_bytes_that_came(shape, content):
    head = json.dumps([["w", "U8", shape, base64.b64encode(content).decode()]])
    with contextlib.suppress(RipstopError):
        tensor = values.decode_inline(head + '\n{"tensor": ["w", null, false]}')
        assert bytes(tensor.flatten().tolist()) == content


@briefly
@given(files_of("epoch=", "base_lr=", "optimizer=", "adam", "train_data=", "~"))
@example(b"train_data=~no-such-user/data")
def test_ps_conf_is_read_or_refused(folder, content):
    (folder / "ps.conf").write_bytes(content)
    with contextlib.suppress(UsageError):
        read = conf.read(folder / "ps.conf")
        assert read.get("epoch", 1) >= 1
        assert 0 < read.get("base_lr", 1) < math.inf


@briefly
@given(files_of("node", "slots", "max_slots", "[", "]", "::1", "@"))
def test_a_host_file_is_read_or_refused(folder, content):
    (folder / "hosts").write_bytes(content)
    with contextlib.suppress(UsageError):
        for host in read_host_file(folder / "hosts"):
            assert host.slots >= 0
            assert host.name
            assert not host.name.startswith("-")  # ssh would take it for an option.


@briefly
@given(
    shape=st.tuples(*[st.sampled_from([0, 1, 2, 2**32 - 1])] * 3),
    pixels=st.binary(max_size=8),
    labels=st.binary(max_size=2),
    packed=st.booleans(),
    kept=st.none() | st.integers(0, 40),
)
@example(shape=(1, 2, 1), pixels=b"ab", labels=b"c", packed=True, kept=None)
def test_mnist_is_read_or_refused(folder, shape, pixels, labels, packed, kept):
    images = struct.pack(">4I", 0x803, *shape) + pixels
    (folder / "train-images-idx3-ubyte").write_bytes(
        (gzip.compress(images) if packed else images)[:kept]
    )
    (folder / "train-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 0x801, shape[0]) + labels)
    with contextlib.suppress(Refusal):
        found, its_pixels, its_labels = layouts.mnist_at(folder)
        assert (len(its_pixels), len(its_labels)) == (math.prod(found), found[0])
