"""Files that user code opens by hand in a block."""

import argparse
import io
import os
import pickle
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, load_model, save_file, save_model
from torch import nn

from paraminit import InitContext, is_lazy, materialize
from tests.oracle import assert_same, lazily
from tests.weights.common import READS_OLD_FORMAT
from tests.weights.deferral.common import assert_loads_lazily, counting_reads, slow_parameters

COUNT = 8  # bytes of the batch norm's counter, which is never lazy


def net(tied=False):
    model = nn.Sequential(nn.Embedding(12, 8), nn.BatchNorm1d(8), nn.Linear(8, 12))
    if tied:
        model[2].weight = model[0].weight
    return model


def filled(state, **options):
    model = net()
    model.load_state_dict(state, **options)
    return model


@pytest.fixture
def files(tmp_path):
    torch.manual_seed(1)
    state = net().state_dict()
    save_file(state, tmp_path / "a.safetensors", {"note": "kept"})
    torch.save(state, tmp_path / "a.bin")
    torch.save(state, tmp_path / "old.bin", _use_new_zipfile_serialization=False)
    run = {"model": state, "step": 3, "args": argparse.Namespace(rate=0.1), "shape": (1, [2])}
    torch.save(run, tmp_path / "run.pt")
    return tmp_path


def by_handle(folder):
    with safe_open(folder / "a.safetensors", "pt") as file:
        assert file.metadata() == {"note": "kept"}
        return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


def by_stream(folder):
    with open(folder / "a.bin", "rb") as stream:
        return torch.load(stream)


READERS = {
    "load_file": lambda folder: load_file(folder / "a.safetensors"),
    "handle": by_handle,
    "torch.load of safetensors": lambda folder: torch.load(folder / "a.safetensors"),
    "torch.load": lambda folder: torch.load(folder / "a.bin"),
    "stream": by_stream,
    "mmap": lambda folder: torch.load(str(folder / "a.bin"), "cpu", mmap=True, weights_only=True),
    "function": lambda folder: torch.load(folder / "a.bin", lambda storage, _: storage),
    "dict": lambda folder: torch.load(folder / "a.bin", {"cuda:0": "cpu"}),
    "trainer's": lambda folder: torch.load(folder / "run.pt", weights_only=False)["model"],
}
if torch.__version__ < "2.13":  # its own torch.load cannot read safetensors
    del READERS["torch.load of safetensors"]


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("reader", READERS)
def test_load_state_dict_reads_nothing_in_the_block(files, reader, assign):
    _, report = assert_loads_lazily(lambda: filled(READERS[reader](files), assign=assign), COUNT)
    assert not report.slow
    assert report["0.weight"].source in ("a.safetensors", "a.bin", "run.pt")


@pytest.mark.parametrize("tied", [False, True])
def test_load_model_finds_ties_without_filling_them(tmp_path, tied):
    save_model(net(tied), tmp_path / "m.safetensors")

    def load():
        model = net(tied)
        assert load_model(model, tmp_path / "m.safetensors") == (set(), [])
        return model

    assert_loads_lazily(load, COUNT)


@pytest.mark.parametrize(
    ("read", "cause"),
    [
        (
            lambda folder: torch.load(folder / "old.bin", weights_only=READS_OLD_FORMAT),
            "old.bin was read whole, because .* old",
        ),
        (
            lambda folder: safetensors.torch.load((folder / "a.safetensors").read_bytes()),
            "read into memory",
        ),
    ],
)
def test_what_must_be_read_whole_is_exact_and_reported(files, read, cause):
    _, report = assert_loads_lazily(lambda: filled(read(files)).double())
    assert len(slow_parameters(report)) == 5
    assert re.search(cause, report["0.weight"].slow_path)


def test_a_pickle_keeps_its_structure_and_what_it_shares(tmp_path):
    flat = torch.arange(24.0)
    parameter = nn.Parameter(torch.ones(3), requires_grad=False)
    parameter.group = "norms"
    saved = {"rows": flat.view(4, 6)[1:], "columns": flat.view(4, 6).t(), "p": parameter}
    saved |= {"again": [parameter], "none": torch.empty(0, 2), "nested": ({"n": torch.tensor(3)},)}
    saved["fp8"] = flat.to(torch.float8_e4m3fn)
    torch.save(saved, tmp_path / "f.pt")
    with InitContext(), counting_reads() as sizes:
        loaded = torch.load(tmp_path / "f.pt")
        loaded["rows"].neg_()
        assert is_lazy(loaded["fp8"]) and not sizes
    saved["rows"].neg_()
    assert loaded["again"][0] is loaded["p"] and loaded["p"].group == "norms"
    assert loaded["nested"][0]["n"].item() == 3
    for name in ("rows", "columns", "p", "none", "fp8"):
        assert torch.equal(loaded[name], saved[name]), name
        assert (type(loaded[name]), loaded[name].stride()) == (
            type(saved[name]),
            saved[name].stride(),
        )
        assert not loaded[name].requires_grad


@pytest.mark.parametrize(
    "saved",
    [
        net(),
        (torch.ones(2), 1),
        {"sparse": torch.eye(3).to_sparse()},
        torch.ones(2).cfloat().conj(),
    ],
    ids=["module", "tuple", "sparse", "conjugate"],
)
def test_a_pickle_of_anything_else_loads_as_usual(tmp_path, saved):
    torch.save(saved, tmp_path / "f.pt")
    with InitContext():
        loaded = torch.load(tmp_path / "f.pt", weights_only=False)
    if isinstance(saved, nn.Module):
        saved, loaded = saved.state_dict(), loaded.state_dict()
    torch.testing.assert_close(loaded, saved, rtol=0, atol=0)


def test_a_generators_state_can_be_restored_in_a_block(tmp_path):
    torch.save({"rng": torch.manual_seed(5).get_state()}, tmp_path / "rng.pt")

    def load():
        torch.set_rng_state(torch.load(tmp_path / "rng.pt")["rng"])
        return nn.Linear(3, 3)

    assert_loads_lazily(load, reads=5056)


@pytest.fixture(scope="module")
def cube(tmp_path_factory):
    path = tmp_path_factory.mktemp("cube") / "cube.safetensors"
    save_file({"cube": torch.arange(120.0).view(4, 5, 6)}, path)
    return path


_BOUND = st.none() | st.integers(-7, 7)
_PART = st.integers(-4, 3) | st.builds(slice, _BOUND, _BOUND, st.none() | st.integers(1, 3))


@settings(max_examples=60)
@given(index=st.lists(_PART, max_size=3).map(tuple))
def test_any_slice_is_the_librarys_own(cube, index):
    expected = safe_open(cube, "pt").get_slice("cube")[index]
    with InitContext():
        part = safe_open(cube, "pt").get_slice("cube")
        actual = part[index]
        assert is_lazy(actual) and (part.get_shape(), part.get_dtype()) == ([4, 5, 6], "F32")
    assert torch.equal(actual, expected)


def test_errors_are_the_librarys_own(files):
    (files / "cut.safetensors").write_bytes((files / "a.safetensors").read_bytes()[:-1])
    (files / "cut.bin").write_bytes((files / "a.bin").read_bytes()[:-50])
    with InitContext():
        with pytest.raises(SafetensorError):
            load_file(files / "cut.safetensors")
        with pytest.raises(FileNotFoundError):
            torch.load(files / "absent.bin")
        with pytest.raises((RuntimeError, OSError)):
            torch.load(files / "cut.bin")
        with pytest.raises(pickle.UnpicklingError, match="Namespace"):
            torch.load(files / "run.pt")
        with safe_open(files / "a.safetensors", "pt") as file:
            with pytest.raises(SafetensorError, match="absent"):
                file.get_tensor("absent")
        with pytest.raises(SafetensorError, match="closed"):
            file.get_tensor("0.weight")


@pytest.mark.parametrize("spoil", [lambda path: path.write_bytes(b"x"), os.remove])
@pytest.mark.parametrize(("reader", "name"), [("load_file", "a.safetensors"), ("mmap", "a.bin")])
def test_a_file_may_be_overwritten_or_removed_after_the_block(files, reader, name, spoil):
    plain = filled(READERS[reader](files))
    model = lazily(lambda: filled(READERS[reader](files)))
    spoil(files / name)
    materialize(model)
    assert_same(model, plain)


def test_a_relative_path_survives_a_change_of_folder(files, monkeypatch):
    monkeypatch.chdir(files)
    models = [lazily(lambda: filled(load_file("a.safetensors")))]
    models.append(lazily(lambda: filled(torch.load("a.bin"))))
    monkeypatch.chdir("..")
    for model in models:
        materialize(model)
        assert torch.equal(model[0].weight, torch.load(files / "a.bin")["0.weight"])


def test_only_the_files_that_the_blocks_thread_opens_are_deferred(files):
    def any_lazy(reader):
        return any(map(is_lazy, READERS[reader](files).values()))

    with InitContext(), ThreadPoolExecutor(1) as pool:
        assert list(pool.map(any_lazy, READERS)) == [False] * len(READERS)
        file = safe_open(files / "a.safetensors", "pt")
        assert is_lazy(pool.submit(file.get_tensor, "0.weight").result())
        assert safe_open(files / "a.safetensors", "numpy").get_tensor("0.weight").shape == (12, 8)
        assert not is_lazy(torch.load(io.BytesIO((files / "a.bin").read_bytes()))["0.weight"])
        assert torch.load(files / "a.bin", "meta")["0.weight"].is_meta


def test_nothing_outlives_the_block(files):
    def readers():
        return dict(vars(safe_open)), dict(vars(safetensors.torch)), torch.load

    before = readers()
    with pytest.raises(ZeroDivisionError), InitContext(lazy=True):
        file, kept = safe_open(files / "a.safetensors", "pt"), torch.load
        part, state = file.get_slice("0.weight"), file.get_tensors()
        raise ZeroDivisionError
    assert readers() == before
    expected = kept(files / "a.bin")["0.weight"]
    for tensor in (expected, part[:], file.get_tensor("0.weight"), state["0.weight"] * 1):
        assert type(tensor) is torch.Tensor and torch.equal(tensor, expected)


def test_a_handle_is_ordinary_once_its_block_has_ended_beside_another(files):
    entered, done = threading.Event(), threading.Event()

    def other_block():
        with InitContext():
            entered.set()
            done.wait(60)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(other_block)
        entered.wait(60)
        try:
            with InitContext():
                file = safe_open(files / "a.safetensors", "pt")
            assert type(file.get_tensor("0.weight")) is torch.Tensor
        finally:
            done.set()


@pytest.mark.parametrize(("at", "chunks"), [(0, 1), (-1, 3), (None, 3)])
def test_equal_reads_chunks_up_to_the_first_difference(tmp_path, at, chunks):
    first = torch.zeros(3, 1 << 19, dtype=torch.int8)
    second = first.clone()
    if at is not None:
        second[at, at] = 1
    save_file({"first": first, "second": second}, tmp_path / "f.safetensors")
    with InitContext(), counting_reads() as sizes:
        first, second = load_file(tmp_path / "f.safetensors").values()
        assert not torch.equal(first, second[1:])
        assert torch.equal(first, second) is (at is None)
        assert is_lazy(first) and is_lazy(second)
    assert sizes == [1 << 19] * 2 * chunks


class Codes(nn.Parameter):
    """As a quantizer's parameter, which keeps its scales to itself."""


def test_the_scales_of_a_quantized_parameter_are_filled_with_it(files):
    def load():
        state, layer = load_file(files / "a.safetensors"), nn.Linear(8, 12)
        layer.weight = Codes(state["2.weight"])
        layer.weight.state = argparse.Namespace(scales=state["0.weight"].amax(1), layer=layer)
        return layer

    expected = load().weight.state.scales
    layer, report = assert_loads_lazily(load)
    os.remove(files / "a.safetensors")
    assert torch.equal(layer.weight.state.scales, expected)
    assert "amax" in report["weight.state.scales"].slow_path


@pytest.mark.parametrize("padding", range(0, 32, 8))
def test_blas_sees_a_tensor_aligned_as_it_is_in_the_mapped_file(tmp_path, padding):
    path = tmp_path / "f.safetensors"
    save_file({"w": torch.randn(32, 32)}, path, {"padding": "x" * padding})

    def load():
        weight = load_file(path)["w"]
        return nn.ParameterList([weight @ torch.randn(32), *torch.svd_lowrank(weight, 4)])

    assert_loads_lazily(load)


def test_a_small_result_that_was_read_is_not_computed_again(tmp_path):
    save_file({"rows": torch.rand(8192, 512).bfloat16()}, tmp_path / "f.safetensors")

    def load():
        rows = load_file(tmp_path / "f.safetensors")["rows"].float()
        means = rows.mean(0)
        assert means.max().item() > means.min().item()
        return nn.ParameterList([means.clone().cumsum_(0), means])

    plain = load()
    with counting_reads() as sizes:
        materialize(model := lazily(load))
    assert sum(sizes) == 8192 * 512 * 2
    assert_same(model, plain)
