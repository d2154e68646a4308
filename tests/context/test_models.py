import inspect

import pytest
import torch
from torch import nn

from paraminit import InitContext, is_lazy, materialize
from tests.oracle import MODELS, assert_exact, assert_same, cast, lazily, plainly

ARGUMENTS = {
    **dict.fromkeys(["in_features", "in1_features", "in2_features", "num_features"], 18),
    **dict.fromkeys(["in_channels", "num_channels", "input_size", "num_embeddings"], 6),
    **dict.fromkeys(["out_features", "out_channels", "hidden_size", "normalized_shape"], 9),
    **dict.fromkeys(["embedding_dim", "embed_dim", "d_model", "num_classes"], 8),
    **dict.fromkeys(["num_groups", "num_heads", "nhead", "num_layers", "kernel_size"], 2),
    **dict.fromkeys(["size", "padding", "output_size", "groups", "norm_type", "dim"], 1),
    **dict.fromkeys(["upscale_factor", "downscale_factor", "threshold", "value"], 2),
    "unflattened_size": (1, 1),
}
FACTORIES = {
    "Transformer": lambda: nn.Transformer(8, 2, 2, 2, 16),
    "TransformerEncoder": lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16), 2),
    "TransformerDecoder": lambda: nn.TransformerDecoder(nn.TransformerDecoderLayer(8, 2, 16), 2),
    "DataParallel": lambda: nn.DataParallel(nn.Linear(3, 4)),
    "FractionalMaxPool2d": lambda: nn.FractionalMaxPool2d(2, output_size=1),
    "FractionalMaxPool3d": lambda: nn.FractionalMaxPool3d(2, output_size=1),
    "ParameterList": lambda: nn.ParameterList([torch.randn(20), nn.Parameter(torch.rand(3))]),
    "ParameterDict": lambda: nn.ParameterDict({"a": torch.randn(20)}),
    **{
        name: lambda name=name: getattr(nn, name)(6, 9, num_layers=2, bidirectional=True)
        for name in ("RNN", "LSTM", "GRU")
    },
    "RNNBase": lambda: nn.RNNBase("LSTM", 6, 9),
    "RNNCellBase": lambda: nn.RNNCellBase(6, 9, True, 2),
    "AdaptiveLogSoftmaxWithLoss": lambda: nn.AdaptiveLogSoftmaxWithLoss(18, 8, [3, 5]),
}
LAYERS = [
    name for name, cls in vars(nn).items() if isinstance(cls, type) and issubclass(cls, nn.Module)
]


def make_layer(name):
    if name in FACTORIES:
        return FACTORIES[name]()
    cls = getattr(nn, name)
    parameters = inspect.signature(cls).parameters.values()
    required = [p for p in parameters if p.default is p.empty and p.kind == p.POSITIONAL_OR_KEYWORD]
    layer = cls(*(ARGUMENTS[p.name] for p in required))
    if name.startswith("Lazy"):
        layer(torch.randn(2, 4, *[3] * (int(name[-2]) if name.endswith("d") else 0)))
    return layer


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", LAYERS)
def test_every_torch_layer_equals_a_plain_build(name):
    assert_exact(lambda: make_layer(name))


@pytest.mark.parametrize("build", MODELS)
def test_transformers_models_equal_a_plain_build(build):
    assert all(map(is_lazy, lazily(build).parameters()))
    _, report = assert_exact(build)
    assert [entry.name for entry in report.slow if entry.kind == "parameter"] == []


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("build", MODELS)
def test_parameters_are_rounded_once_and_buffers_not_at_all(build, dtype):
    plain = cast(plainly(build), dtype)
    assert_same(plainly(InitContext(dtype=dtype)(build)), plain)
    model = lazily(build, dtype=dtype)
    assert {parameter.dtype for parameter in model.parameters()} == {dtype}
    materialize(model)
    assert_same(model, plain)
