"""What saving under `enable()` assumes of the libraries. test_targets.py checks the wrappers."""

import importlib
import io
import zipfile

import pytest
import torch
from torch import nn

from paraminit._compat import bnb, frames, saving_targets
from paraminit._compat.torch_archive import Skeleton


@pytest.mark.parametrize(("home", "names"), frames._ADDRESS_READERS.items())
def test_the_functions_that_read_addresses_are_there(home, names):
    pytest.importorskip(home.partition(".")[0])
    module = importlib.import_module(home)
    assert {getattr(module, name).__module__ for name in names} == {home}


def test_a_filled_skeleton_is_the_archive_that_torch_writes():
    shared = torch.arange(6.0)
    value = {"a": shared[2:], "empty": torch.empty(0), "b": [shared, torch.tensor(3)]}
    skeleton, ours, theirs = (
        Skeleton(torch.save, value, lambda _: False),
        io.BytesIO(),
        io.BytesIO(),
    )
    assert skeleton.is_understood
    skeleton.fill(ours.write, lambda tensor: iter([bytes(tensor.untyped_storage())]))
    torch.save(value, theirs)

    def records(stream):
        found = zipfile.ZipFile(stream).infolist()
        return [(r.filename, r.header_offset, r.CRC) for r in found if "_id" not in r.filename]

    assert records(ours) == records(theirs) and zipfile.ZipFile(ours).testzip() is None


def test_what_changes_a_state_dict_is_seen():
    class WithExtraState(nn.Module):
        def get_extra_state(self):
            return 1

    layer = nn.BatchNorm1d(1)
    assert saving_targets.has_plain_state_dict(layer)
    layer.register_state_dict_post_hook(lambda *_: None)
    assert not any(map(saving_targets.has_plain_state_dict, (layer, WithExtraState())))


def test_a_4_bit_layer_adds_only_its_scales_to_a_state_dict():
    layers = pytest.importorskip("bitsandbytes").nn
    with torch._dynamo.config.patch(disable=True):
        layer = layers.Linear4bit(16, 8).to("cpu")
    assert saving_targets.has_plain_state_dict(layer)
    assert not bnb.has_stock_state_dict(layers.Linear8bitLt(16, 8))
    assert list(layer.state_dict()) == ["weight", "bias", *bnb.saved_scales(layer.weight)]
