"""Things that constructors do. The right value is always a plain build's."""

import copy
import functools
import io
import random
import sys

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

from paraminit import InitContext, ManagedParameter, is_lazy, materialize, verify
from tests.oracle import assert_exact, assert_same, lazily, llama, module, plainly

CONSTRUCTORS = []


def constructor(init):
    CONSTRUCTORS.append(module(init))
    return CONSTRUCTORS[-1]


@constructor
def formulas(self):
    self.a_log = nn.Parameter(torch.log(torch.arange(1, 40, dtype=torch.float32)).repeat(3, 1))
    self.scale = nn.Parameter(torch.ones(7))
    angles = torch.outer(torch.arange(9.0), 1 / 10000 ** (torch.arange(0, 8, 2) / 8))
    self.register_buffer("rotary", torch.polar(torch.ones_like(angles), angles), persistent=False)
    self.register_buffer("pairs", torch.view_as_real(self.rotary.clone()))
    self.register_buffer("mask", torch.ones(5, 5).tril().bool())
    self.register_buffer("bits", torch.randn(20).view(torch.int32))


@constructor
def parent_overwrites(self):
    self.embed = nn.Embedding(11, 20, padding_idx=4)
    self.qkv = nn.Linear(8, 24)
    for third in self.qkv.weight.chunk(3):
        nn.init.xavier_normal_(third.detach())
    self.qkv.bias.data.mul_(0.5)
    self.out = nn.Linear(8, 8)
    self.out.weight.data = torch.randn(4, 8) * 0.02
    self.out.bias.data = torch.tensor([1.0, 2.0, 3.0, 4.0])


@constructor
def whole_tensor_initialisers(self):
    for name in ("xavier_uniform_", "kaiming_normal_", "orthogonal_", "eye_"):
        self.register_parameter(name, nn.Parameter(getattr(nn.init, name)(torch.empty(9, 20))))
    self.sparse = nn.Parameter(nn.init.sparse_(torch.empty(9, 20), 0.5))
    self.dirac = nn.Parameter(nn.init.dirac_(torch.empty(4, 4, 3)))
    self.tight = nn.Parameter(nn.init.trunc_normal_(torch.empty(30, 20), a=-1, b=1))
    self.narrow = nn.Parameter(nn.init.trunc_normal_(torch.empty(30, 20), a=1.0, b=1.2))


@constructor
def reparametrised(self):
    self.a = parametrizations.weight_norm(nn.Conv1d(4, 6, 3))
    self.b = parametrizations.spectral_norm(nn.Linear(20, 17))
    self.c = parametrizations.orthogonal(nn.Linear(6, 4))
    self.d = nn.utils.weight_norm(nn.Linear(5, 6))
    self.e = nn.utils.spectral_norm(nn.Linear(5, 6))
    self.f = parametrize.register_parametrization(nn.Linear(5, 6), "weight", nn.Tanh())


@constructor
def reads_values(self):
    rates = [rate.item() for rate in torch.linspace(0, 0.3, 4)]
    self.a = nn.Linear(20, 3)
    found = [*rates, *self.a.bias.tolist(), float(self.a.weight.detach().numpy().sum())]
    found.append(1.0 if (self.a.weight > 0.2).any() else 2.0)
    found.append(len(f"{self.a.weight} {self.a.bias} {torch.rand(()):.3f} {torch.rand(3)!r}"))
    self.found = nn.Parameter(torch.tensor(found))
    self.scalars = nn.Parameter(torch.tensor([torch.rand(()), torch.rand(1)[0]]))
    self.count = nn.Linear(int(torch.randint(2, 9, ())), (torch.rand(9) > 0.3).nonzero().numel())
    self.chosen = nn.Parameter(self.a.weight[self.a.weight > 0].detach())
    self.array = nn.Parameter(torch.tensor(np.asarray(torch.rand(4)) * 2))


@constructor
def dummy_forward(self):
    self.features = nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(0.5), nn.MaxPool2d(2), nn.Flatten()
    )
    self.head = nn.Linear(self.features(torch.randn(2, 3, 8, 8)).shape[1], 5)
    self.encoder = nn.TransformerEncoderLayer(8, 2, 16)
    self.rnn = nn.LSTM(8, 6)
    self.tail = nn.Linear(self.rnn(self.encoder(torch.randn(3, 2, 8)))[0].shape[-1], 2)


@constructor
def forward_under_inference_mode(self):
    self.first = nn.Linear(4, 6)
    with torch.inference_mode():
        width = self.first(torch.zeros(1, 2, 4)).flatten().shape[0]
    self.second = nn.Linear(width, 3)


@constructor
def seeds(self):
    self.a = nn.Linear(20, 20)
    for name in "bc":
        torch.manual_seed(1)
        self.add_module(name, nn.Linear(20, 20))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(2)
        self.d = nn.Linear(20, 20)
    generator = torch.Generator().manual_seed(3)
    self.e = nn.Parameter(torch.randn(50, generator=generator))
    self.register_buffer("own_state", generator.get_state())
    self.register_buffer("global_state", torch.default_generator.get_state())
    self.f = nn.Parameter(torch.randn(3) + torch.randn(3))  # leaves a cached sample in between


@constructor
def other_generators(self):
    np.random.seed(0)
    random.seed(0)
    array = np.random.rand(4, 5).astype(np.float32)
    self.copied = nn.Linear(5, 4)
    self.copied.weight.data.copy_(torch.from_numpy(array))
    self.shared = nn.Parameter(torch.from_numpy(array))
    self.scaled = nn.Parameter(torch.rand(4, 5) * torch.from_numpy(array) * random.random())
    array *= 2


@constructor
def writes_through_numpy(self):
    self.a = nn.Linear(5, 4)
    before = self.a.weight.detach().clone()
    array = self.a.weight.detach().numpy()
    array[0] = 3
    self.a.weight.data[1].mul_(2)
    self.b = nn.Parameter(before + torch.tensor(array))


@constructor
def data_dependent_draws(self):
    self.a = nn.Parameter(torch.poisson(torch.rand(30) * 9))
    self.b = nn.Parameter(torch.distributions.Beta(2.0, 3.0).sample((20,)))
    self.register_buffer("c", torch.multinomial(torch.rand(30), 5))
    self.register_buffer("d", torch.randperm(30))
    self.e = nn.Parameter(torch.normal(torch.zeros(30), torch.rand(30)))
    self.after = nn.Linear(20, 20)


@constructor
def copies_and_drops(self):
    layer = nn.Linear(20, 20)
    layer.register_buffer("table", torch.rand(5))
    layer.register_buffer("literal", torch.tensor([1.0]))
    self.layers = nn.ModuleList(copy.deepcopy(layer) for _ in range(2))
    nn.init.normal_(self.layers[1].weight)
    self.layers[1].table.add_(1)
    nn.Linear(30, 30)
    self.skipped = nn.utils.skip_init(nn.Linear, 20, 4)
    self.skipped.reset_parameters()


@constructor
def explicit_types(self):
    self.a = nn.Linear(20, 20, device="cpu", dtype=torch.bfloat16)
    self.b = nn.Linear(20, 20).double()
    self.c = nn.Conv2d(4, 4, 3).to(memory_format=torch.channels_last)
    nn.init.normal_(self.c.weight)
    torch.set_default_dtype(torch.float64)
    self.d = nn.Embedding(7, 9)
    self.e = nn.Parameter(torch.arange(9) / 7)
    torch.set_default_dtype(torch.float32)
    self.legacy = nn.Parameter(torch.Tensor(4, 6).uniform_())
    self.older = nn.Parameter(torch.FloatTensor(20).normal_())
    self.scalar = nn.Parameter(torch.randn(()))
    self.empty = nn.Parameter(torch.randn(0, 3))


@constructor
def changes_shapes_in_place(self):
    self.a = nn.Parameter(torch.randn(4, 6).t_().unsqueeze_(0))
    self.b = nn.Parameter(torch.rand(4).resize_(2, 9).normal_())
    self.c = nn.Parameter(torch.randn(5, 5, out=torch.empty(0)))
    self.d = nn.Parameter(torch.empty(3).set_(torch.rand(8)))
    self.e = nn.Parameter()
    self.e.data = torch.randn(20)
    self.register_buffer("sparse", torch.rand(4, 4).to_sparse().to_dense())


@constructor
def ties_and_aliases(self):
    self.embed = nn.Embedding(11, 20)
    self.head = nn.Linear(20, 11)
    self.head.weight = self.embed.weight
    fused = torch.randn(6, 20)
    self.upper, self.lower = nn.Parameter(fused[:4]), nn.Parameter(fused[2:])
    self.upper.data.mul_(2)
    self.again = self.head


@constructor
def saves_and_loads(self):
    self.a, self.b = nn.Linear(5, 4), nn.Linear(5, 4)
    file = io.BytesIO()
    torch.save(self.a.state_dict(), file)
    file.seek(0)
    self.b.load_state_dict(torch.load(file))


@constructor
def takes_a_gradient(self):
    self.a = nn.Linear(20, 4)
    self.a(torch.randn(3, 20)).square().sum().backward()
    self.a.weight.data -= 0.1 * self.a.weight.grad


@constructor
def other_kinds_of_tensor(self):
    self.register_buffer(
        "q", torch.quantize_per_tensor(torch.randn(20), 0.1, 0, torch.qint8).int_repr()
    )
    self.complex = nn.Parameter(torch.randn(20, dtype=torch.cfloat).conj() * 0.1)
    self.sobol = nn.Parameter(torch.quasirandom.SobolEngine(3, scramble=True).draw(5))
    self.through_dlpack = nn.Parameter(torch.from_dlpack(torch.rand(5)))
    x = torch.rand(4)
    self.answers = nn.Buffer(torch.tensor([x.is_set_to(x.data), x.is_set_to(x[1:]), x.equal(x)]))


@constructor
def transforms(self):
    if hasattr(torch.jit, "script"):
        self.scripted = torch.jit.script(nn.Sequential(nn.Linear(20, 4), nn.BatchNorm1d(4)))
    self.mapped = nn.Parameter(torch.vmap(torch.dot)(torch.rand(3, 4), torch.rand(3, 4)))
    self.pruned = prune.l1_unstructured(nn.Linear(20, 20), "weight", 0.3)
    self.flat = nn.Linear(20, 20)
    nn.utils.vector_to_parameters(torch.randn(420), self.flat.parameters())
    with torch.autocast("cpu"):
        self.mixed = nn.Parameter(self.flat(torch.randn(3, 20)).detach())


def test_lazy_layers_may_find_their_shapes_after_the_block():
    def build():
        return nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.Linear(4, 4))

    models = []
    for builder in (InitContext()(build), build):
        models.append(plainly(builder))
        models[-1](torch.ones(2, 20))
    assert_same(*models)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("build", CONSTRUCTORS)
def test_the_constructor_gives_its_plain_result(build):
    assert_exact(build)
    assert verify(build).difference is None


def test_overlapping_parameters_go_on_sharing_memory():
    model, _ = assert_exact(ties_and_aliases)
    model.upper.data.fill_(5)
    assert model.lower[:2].eq(5).all() and not model.lower[2:].eq(5).any()


def test_a_read_computes_only_what_it_needs():
    with InitContext(lazy=True):
        layer = nn.Linear(1_000_000, 1_000_000, bias=False)  # 4 TB
        first, total = layer.weight[0, 0].item(), layer.weight[-1, :5].sum().item()
    assert 0 < abs(first) <= 1e-3 and 0 < abs(total) <= 5e-3
    assert is_lazy(layer)


def test_meta_tensors_stay_on_meta_and_draw_nothing():
    @module
    def partly_meta(self):
        self.a = nn.Linear(20, 20, device="meta")
        self.b = nn.Linear(20, 20).to("meta")
        self.c = nn.Linear(20, 20)

    model = plainly(InitContext()(partly_meta))
    assert model.a.weight.is_meta and model.b.weight.is_meta
    assert torch.equal(model.c.weight, plainly(partly_meta).c.weight)


@pytest.mark.cuda
def test_tensors_made_on_an_accelerator_get_its_values():
    @module
    def on_gpu(self):
        self.a = nn.Linear(20, 20, device="cuda")
        self.b = nn.Linear(20, 20).cuda()
        nn.init.normal_(self.b.weight)
        self.c = nn.Linear(20, 20).cuda()

    assert_same(plainly(InitContext("cuda")(on_gpu)), plainly(on_gpu).cpu())


def test_tensors_outside_parameters_get_their_values():
    @module
    def loose(self):
        self.attribute = torch.rand(5)
        self.listed = [nn.Parameter(torch.rand(5)), {"deep": torch.rand(5)}]
        hidden = torch.rand(5)
        self.closure = lambda x: x * hidden

    plain, (model, _) = plainly(loose), assert_exact(loose)
    assert type(model.attribute) is torch.Tensor and torch.equal(model.attribute, plain.attribute)
    assert type(model.listed[0]) is ManagedParameter
    assert torch.equal(model.listed[1]["deep"], plain.listed[1]["deep"])
    assert type(model.closure(2)) is torch.Tensor and torch.equal(
        model.closure(2), plain.closure(2)
    )


@pytest.mark.parametrize("lazy", [False, True])
def test_a_cached_placeholder_does_not_poison_a_later_model(lazy):
    @functools.cache
    def table():
        return torch.arange(4.0).exp()

    @module
    def cached(self):
        self.weight = nn.Parameter(table() * 2)

    with InitContext(lazy=lazy):
        first = cached()
    later = cached()
    assert type(table()) is torch.Tensor and type(later.weight) is nn.Parameter
    table().zero_()
    materialize(first)
    assert torch.equal(first.weight, torch.arange(4.0).exp() * 2)
    assert torch.equal(later.weight, first.weight)


def test_a_buffer_shared_with_a_lazy_model_gives_real_results():
    with InitContext(lazy=True):
        first = nn.BatchNorm1d(3)
    result = torch.full((3,), 2.0) * first.running_var[:3].cos()
    assert type(result) is torch.Tensor and torch.equal(result, 2 * torch.ones(3).cos())
    assert is_lazy(first.running_var)


def test_a_constant_made_by_an_import_becomes_ordinary(tmp_path, monkeypatch):
    source = "import torch\nTABLE = torch.linspace(0, 1, 5)\nclass Net(torch.nn.Linear): pass\n"
    (tmp_path / "imported_inside.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    with InitContext(lazy=True):
        import imported_inside

        model = imported_inside.Net(2, 2)
    del sys.modules["imported_inside"]
    assert is_lazy(model)
    assert torch.equal(imported_inside.TABLE, torch.linspace(0, 1, 5))
    assert type(imported_inside.TABLE) is torch.Tensor


def test_a_stored_view_of_a_parameter_passes_gradients_to_it():
    @module
    def transposed(self):
        self.weight = nn.Parameter(torch.randn(4, 5))
        self.view = self.weight.t()
        self.doubled = self.weight * 2

    model, _ = assert_exact(transposed)
    model.view[0].sum().backward()
    assert model.weight.grad[:, 0].eq(1).all() and model.weight.grad[:, 1:].eq(0).all()
    with pytest.raises(RuntimeError, match="Compute it in forward"):
        model.doubled.sum().backward()


@pytest.mark.parametrize("lazy", [False, True])
def test_from_pretrained_works_inside_the_block(tmp_path, lazy):
    llama().save_pretrained(tmp_path)
    build = functools.partial(transformers.LlamaForSequenceClassification.from_pretrained, tmp_path)
    model = plainly(InitContext(lazy=lazy)(build))
    materialize(model)
    assert_same(model, plainly(build))


def test_a_bad_operation_raises_where_it_would_without_us():
    with InitContext(lazy=True):
        with pytest.raises(RuntimeError, match="must match"):
            torch.zeros(3) + torch.zeros(4)
        with pytest.raises(RuntimeError, match="std >= 0"):
            torch.empty(20).normal_(0, -1)
        with pytest.raises(RuntimeError, match="leaf Variable"):
            nn.Linear(2, 2).weight.zero_()


def test_an_error_that_only_values_reveal_names_the_tensor_and_changes_nothing():
    @module
    def singular(self):
        self.fine = nn.Linear(3, 3)
        self.bad = nn.Parameter(torch.rand(3)[torch.arange(2, 5)])

    model = lazily(singular)
    with pytest.raises(RuntimeError, match=r"bad.*out of bounds"):
        materialize(model)
    assert all(map(is_lazy, model.parameters()))
