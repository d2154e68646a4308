"""An operator is deferred only where that is known to give the plain result."""

import contextlib
import copy
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.dlpack import to_dlpack

from paraminit import InitContext, is_lazy, materialize, tape
from paraminit._compat import torch_settings
from tests.oracle import assert_exact, assert_same, lazily, module, plainly
from tests.tape.custom import SCALE, noisy, scaled_

pytestmark = pytest.mark.filterwarnings("ignore")


def holding(make):
    """A module with `make()` as a buffer, and a layer that shows where the generator stood."""

    def init(self):
        self.register_buffer("made", make().detach())
        self.after = nn.Linear(5, 5)

    return module(init)


@pytest.mark.parametrize(
    "use", [lambda x: x, lambda x: x.exp() * 2, lambda x: torch.empty(40).copy_(x)]
)
def test_a_custom_operator_may_draw_and_is_reported(use):
    _, report = assert_exact(holding(lambda: use(noisy(torch.zeros(40)))))
    assert f"early, for noisy at {__file__}" in report["made"].slow_path
    assert report["after.weight"].slow_path is None


def test_a_custom_operator_may_use_a_placeholder_that_it_was_not_given():
    def make():
        x, SCALE[0] = torch.ones(4), torch.rand(4)
        scaled_(x)
        SCALE[0] = 2.0
        return x

    assert_exact(holding(make))


def test_a_custom_operator_sees_the_state_of_its_own_moment():
    def make():
        x = torch.ones(4)
        for SCALE[0] in (2.0, 3.0):
            scaled_(x)
        return x

    assert assert_exact(holding(make))[0].made.tolist() == [6] * 4


def channels_last(*shape):
    return torch.randn(shape).to(memory_format=torch.channels_last)


LAYOUTS = {
    "svd": lambda: torch.linalg.svd(torch.randn(64, 48), full_matrices=False).Vh,
    "qr": lambda: torch.linalg.qr(torch.randn(3, 40, 30)).Q,
    "eig": lambda: torch.linalg.eig(torch.randn(30, 30)).eigenvectors,
    "convolution": lambda: torch.conv2d(torch.randn(2, 4, 18, 18), channels_last(12, 4, 3, 3)),
    "reflection": lambda: functional.pad(channels_last(2, 11, 12, 13), [1] * 4, "reflect"),
    "constant": lambda: functional.pad(channels_last(2, 11, 12, 13), [1, 20]),
    "roll": lambda: channels_last(2, 11, 12, 13).roll(1, 2),
    "cat": lambda: torch.cat([channels_last(2, 11, 12, 13), channels_last(2, 30, 12, 13)], 1),
    "gaps": lambda: torch.randn(20, 30, 40).permute(2, 0, 1)[::2, :1].exp(),
}


@pytest.mark.parametrize("make", LAYOUTS.values(), ids=LAYOUTS)
def test_an_output_is_lazy_and_has_the_strides_of_the_real_kernel(make):
    with tape.record():
        out = make()
        assert tape.is_pending(out)
    assert out.stride() == make().stride()
    assert_exact(holding(lambda: (out := make()) + torch.randn_like(out)))


def test_what_initialisers_use_is_recorded_without_its_memory():
    with tape.record():
        w = torch.empty(2_000_000, 1_000_000)  # 8 TB
        results = [*torch.linalg.qr(w), *torch.linalg.svd(w, full_matrices=False), w.T @ w]
        results += [w.norm(dim=1), w.mean(0), w.pow(2), w.tril(), torch.linalg.matrix_norm(w, 2)]
        results += [w.topk(1000).values, w[torch.arange(10**12)[:: 10**6]], w.cumsum(1)]
        results += [w.roll(1, 0), torch.conv2d(w[None, None], torch.ones(4, 1, 3, 3))]
        assert all(map(tape.is_pending, results))


@pytest.mark.parametrize("source", ["lazy", "real", "parameter"])
def test_spectra_come_from_the_routine_that_plain_torch_picks(source):
    values = torch.randn(64, 64).tolist()

    def make():
        w = torch.tensor(values) if source == "real" else torch.randn(64, 64)
        w = nn.Parameter(w) if source == "parameter" else w
        norms = [torch.linalg.matrix_norm(w, kind)[None] for kind in (2, "nuc")]
        spectra = [torch.linalg.svdvals(w), torch.linalg.eigvalsh(w), torch.linalg.eigvals(w).real]
        return torch.cat([*norms, *spectra])

    assert_exact(holding(make))


@pytest.mark.parametrize("with_gradient", [False, True])
def test_a_smoothed_loss_sums_its_weights_in_the_order_of_plain_torch(with_gradient):
    def make():
        logits, labels = torch.randn(50, 7, requires_grad=with_gradient), torch.randint(7, (50,))
        options = {"ignore_index": 1, "label_smoothing": 0.1}
        weights = torch.rand(20, 7)
        losses = [nn.functional.cross_entropy(logits, labels, w, **options) for w in weights]
        assert losses[0].requires_grad == with_gradient
        return torch.stack(losses).detach()

    assert_exact(holding(make))


def test_a_spectrum_of_a_lazy_model_stays_lazy_after_the_block():
    models = [builder(lambda: nn.Linear(64, 64)) for builder in (lazily, plainly)]
    norms = [torch.linalg.matrix_norm(model.weight.data, 2) for model in models]
    assert is_lazy(norms[0]) and norms[0].item() == norms[1].item()


def lstm_without_a_graph():
    with torch.no_grad():
        return nn.LSTM(4, 4)(torch.randn(3, 2, 4))[0]


def packed_lstm():
    lengths = torch.arange(3, 1, -1)
    packed = nn.utils.rnn.pack_padded_sequence(torch.randn(3, 2, 4), lengths)
    return nn.utils.rnn.pad_packed_sequence(nn.LSTM(4, 4, 2, dropout=0.5)(packed)[0])[0]


def shifted_by_a_compiled_function(backend):
    hidden, layer = torch.randn(8), nn.Linear(8, 8)
    shift = torch.compile(lambda x: layer(x) * hidden + torch.rand_like(x), backend=backend)
    return shift(torch.randn(8))


def draws_twice(graph, inputs):
    """A backend whose results, like Inductor's, are not those of the uncompiled function."""
    return lambda *args: (torch.rand(()), graph(*args))[1]


def fused_attention():
    with torch.no_grad():
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
        scripted = torch.jit.script(layer) if hasattr(torch.jit, "script") else layer
        return layer(x := torch.randn(2, 5, 8)) + scripted(x)


def self_attention():
    with torch.no_grad():
        return nn.MultiheadAttention(4, 2, batch_first=True).eval()(
            x := torch.randn(2, 3, 4), x, x
        )[0]


def each_added_to_the_other():
    a, b = torch.randn(5), torch.randn(5)
    torch._foreach_add_([a, b, a], [b, a.data, b])
    return a * b


WORK_PLAINLY = {
    "one tensor thrice": self_attention,
    "reads its own writes": each_added_to_the_other,
    "fused attention": fused_attention,
    "poisson": lambda: torch.poisson(torch.ones(9), generator=torch.Generator().manual_seed(1)),
    "lstm": lstm_without_a_graph,
    "packed lstm": packed_lstm,
    "embedding_bag": lambda: nn.EmbeddingBag(9, 4)(torch.randint(9, (3, 5))),
    "tensor_split": lambda: torch.randn(9).tensor_split(torch.arange(2, 5))[0],
    "quantize_dynamic": lambda: torch.ao.quantization.quantize_dynamic(
        nn.Sequential(nn.Linear(8, 8))
    )(torch.randn(2, 8)),
    "to_dlpack": lambda: torch.from_dlpack(to_dlpack(torch.randn(5))),
    "compiled": lambda: shifted_by_a_compiled_function("eager"),
    "compiled otherwise": lambda: shifted_by_a_compiled_function(draws_twice),
    "cond": lambda: torch.cond(torch.rand(()) > 0.5, torch.sin, torch.cos, (torch.randn(3),)),
    "beyond its view": lambda: torch.as_strided_copy(torch.randn(20)[8:10], (4,), (3,), 1),
}


@pytest.mark.parametrize("make", WORK_PLAINLY.values(), ids=WORK_PLAINLY)
def test_what_works_plainly_works_in_a_block(make):
    _, report = assert_exact(holding(make))
    assert report["after.weight"].source.startswith("uniform_")  # the recording went on
    assert to_dlpack is torch._C._to_dlpack


def test_a_factorisation_that_fails_raises_where_it_would_without_us():
    with InitContext(lazy=True), pytest.raises(torch.linalg.LinAlgError, match="positive-definite"):
        torch.linalg.cholesky(-torch.eye(3))


@contextlib.contextmanager
def flushing_denormals():
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor cannot flush denormals")
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


@contextlib.contextmanager
def more_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(threads + 2)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


SETTINGS = {
    "threads": (more_threads, lambda: torch.randn(16, 20_000).flatten().cumsum(0).sum()),
    "tiny product": (flushing_denormals, lambda: torch.randn(50) * 1e-20 * 1e-19),
    "tiny draw": (flushing_denormals, lambda: torch.empty(50).normal_(0, 2e-38)),
    "tiny cast": (flushing_denormals, lambda: (torch.randn(50).double() * 1e-39).float()),
    "mkldnn": (
        lambda: torch.backends.mkldnn.flags(enabled=False),
        lambda: torch.conv2d(torch.randn(2, 16, 20, 20), torch.randn(8, 16, 3, 3)),
    ),
}


@pytest.mark.parametrize("when", ["recording", "replay"])
@pytest.mark.parametrize(("setting", "make"), SETTINGS.values(), ids=SETTINGS)
def test_a_replay_has_the_settings_of_its_recording(setting, make, when):
    with setting() if when == "recording" else contextlib.nullcontext():
        plain, model = plainly(holding(make)), lazily(holding(make))
    with setting() if when == "replay" else contextlib.nullcontext():
        before = torch_settings.current()
        materialize(model)
        assert torch_settings.current() == before
    assert_same(model, plain)


@pytest.mark.parametrize(
    ("write", "by_region"),
    [
        (lambda x, out: torch.cat(x.split(4)[::2], out=out), True),
        (lambda x, out: torch.mul(x[:8], 2, out=out), True),
        (lambda x, out: torch.mm(x.T, x, out=out), False),
    ],
)
def test_an_out_argument_counts_as_written(write, by_region):
    _, report = assert_exact(holding(lambda: write(torch.randn(16, 8), torch.empty(8, 8))))
    assert not report["made"].unwritten
    assert (report["made"].slow_path is None) == by_region


@pytest.mark.parametrize("grad_dtype", [torch.float32, torch.float64, None])
def test_a_parameter_keeps_its_grad_dtype(grad_dtype):
    def build():
        layer = nn.Linear(8, 8)
        layer.weight.grad_dtype = grad_dtype
        return layer

    model = assert_exact(build)[0].bfloat16()
    assert (model.weight.grad_dtype, model.bias.grad_dtype) == (grad_dtype, torch.bfloat16)
    assert not vars(model.weight)


@pytest.mark.parametrize("lazy", [False, True])
def test_a_shallow_copy_lists_its_own_parameters(lazy):
    model = plainly(InitContext(lazy=lazy)(lambda: nn.Linear(8, 8)))
    twin = copy.copy(model)
    assert twin.weight is model.weight
    twin._parameters = {"bias": nn.Parameter(torch.ones(8))}
    assert [name for name, _ in twin.named_parameters(trainable=True)] == ["bias"]
    assert not list(model._replicate_for_data_parallel().parameters())
    assert len(list(model.parameters())) == 2
    del model
    assert next(twin.parameters()) is twin.bias


@pytest.mark.slow
def test_a_script_that_ends_with_a_model_alive_is_silent():
    script = """
import torch, paraminit
with paraminit.InitContext(lazy=True):
    torch.model = torch.nn.Linear(4, 4)
paraminit.materialize(torch.model)
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "Exception ignored" not in run.stderr
