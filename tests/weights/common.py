import json

import torch
from safetensors.torch import save_file

from paraminit.base.boxes import shape_of, whole
from paraminit.weights import open_weights

READS_OLD_FORMAT = torch.__version__ < "2.16"  # with weights_only=True


def sample():
    generator = torch.Generator().manual_seed(0)
    return {
        "a.weight": torch.randn(7, 5, generator=generator),
        "a.bias": torch.randn(7, generator=generator).bfloat16(),
        "b.count": torch.tensor(3),
        "b.mask": torch.tensor([True, False, True]),
        "b.empty": torch.zeros(0, 4),
    }


def read(source, region=None, dtype=None):
    region = whole(source.shape) if region is None else region
    out = torch.empty(shape_of(region), dtype=dtype or source.dtype)
    source.read(region, out)
    return out


def contents(weights):
    (checkpoint,) = open_weights(weights)
    return {key: read(source) for key, source in checkpoint.tensors.items()}


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    for key, tensor in expected.items():
        assert actual[key].dtype == tensor.dtype and torch.equal(actual[key], tensor), key


def save_shards(folder, state, stem="model", suffix=".safetensors", index=True):
    places = {key: f"{stem}-0000{1 + n % 2}-of-00002{suffix}" for n, key in enumerate(state)}
    for name in set(places.values()):
        part = {key: state[key] for key in state if places[key] == name}
        (save_file if suffix == ".safetensors" else torch.save)(part, folder / name)
    if index:
        text = json.dumps({"metadata": {}, "weight_map": places}, indent=2)
        (folder / f"{stem}{suffix}.index.json").write_text(text)
    return places


def bytes_read():
    with open("/proc/self/io") as counters:
        return int(counters.readline().split()[1])
