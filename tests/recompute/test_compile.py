import copy

import pytest
import torch
from torch import nn

from paraminit import apply_block_checkpointing
from paraminit.recompute.policy import MODES
from tests.recompute.models import Layer, Toy, allocated_by_forward, build, gradients

BATCH = {"x": torch.linspace(-1, 1, 4096).view(-1, 8)}
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class Normed(Layer):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(8)


class Breaking(Normed):
    def forward(self, x):
        torch._dynamo.graph_break()
        return super().forward(x)


def assert_compiled_alike(model, batch, target, *, blocks=(), **options):
    plain = copy.deepcopy(model)
    apply_block_checkpointing(model, target)
    for module in blocks or [model]:
        module.compile(**{"backend": "aot_eager"} | options)
    torch.testing.assert_close(gradients(model, batch), gradients(plain, batch))
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    return plain


def test_the_compiler_recomputes_as_the_mode_says():
    held = []
    for target in ("none", {"selective": "all"}, {"full": "all"}):
        model = Toy(2, Normed)
        assert_compiled_alike(model, BATCH, target, fullgraph=True)
        held.append(allocated_by_forward(model, BATCH))
    assert held[0] > 1.2 * held[1] > 1.2**2 * held[2]


def test_blocks_that_are_compiled_one_by_one_share_a_graph():
    model, graphs = Toy(4), []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    batch = {"x": BATCH["x"].clone().requires_grad_()}
    assert_compiled_alike(model, batch, "all", blocks=model.layers, backend=backend, fullgraph=True)
    assert len(graphs) == 1
    before = allocated_by_forward(model, batch)
    apply_block_checkpointing(model, "none")
    assert allocated_by_forward(model, batch) > 2 * before


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.quick_cases("full")
def test_a_graph_break_in_a_block_updates_nothing_twice(mode):
    assert_compiled_alike(Toy(2, Breaking), BATCH, {mode: "all"})


@pytest.mark.parametrize("mode", MODES)
def test_a_compiled_part_runs_inside_an_eager_block(mode):
    model = Toy(2)
    assert_compiled_alike(model, BATCH, {mode: "all"}, blocks=[b.attn for b in model.layers])


def test_llama_compiles_whole_with_its_cache_on():
    model, batch = build("llama", layers=2, use_cache=True)
    assert_compiled_alike(model, batch, {"full": [0], "selective": [1]}, fullgraph=True)
    output = model(**batch)
    output.loss.backward()
    assert output.past_key_values.get_seq_length() == 32


@slow
@pytest.mark.parametrize("kind", ["t5", "vit", "unet"])
def test_other_models_compile(kind):
    model, batch = build(kind)
    assert_compiled_alike(model, batch, {"full": [0], "selective": [1]}, fullgraph=True)


@slow
def test_inductor_compiles_the_modes():
    model, batch = build("llama", layers=3)
    target = {"full": [0], "selective": [1], "offload": [2]}
    assert_compiled_alike(model, batch, target, backend="inductor")
