import gc
import weakref

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from paraminit import HookRegistry, WeightsError, apply_layerwise_upcasting, fingerprint, load, save
from paraminit._compat import torch_dist
from paraminit.upcasting import copies
from paraminit.weights.hashing import hash_of
from tests.upcasting.common import E4M3, E5M2, assert_same_state, batch, cast_with_twin, net


def stored(seed=0, storage=E4M3, dtype=torch.float32, **options):
    model = net(seed).to(dtype)
    apply_layerwise_upcasting(model, storage, dtype, **options)
    return model


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("scaling", ["channel", None])
@pytest.mark.parametrize(
    ("storage", "dtype"),
    [(E4M3, torch.bfloat16), (E4M3, torch.half), (E5M2, torch.half), (torch.half, torch.float32)],
)
def test_it_loads_into_a_stock_model_and_back_unchanged(storage, dtype, scaling, assign):
    state = stored(0, storage, dtype, scaling=scaling).state_dict()
    stock, other = net(1).to(dtype), stored(1, storage, dtype, scaling=scaling)
    stock.load_state_dict(state)
    assert_same_state(state, stock.state_dict())
    other.load_state_dict(stock.state_dict(), assign=assign)
    assert_same_state(other.state_dict(), state)
    assert other.embed.weight_codes.dtype == torch.uint8


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("storage", [E4M3, E5M2])
def test_loading_its_own_state_keeps_the_fingerprint(storage, assign):
    """A channel whose peak is rounded down to half the largest code would fit a smaller scale."""
    model = nn.Sequential(nn.Linear(8, 2)).requires_grad_(False)
    nn.init.constant_(model[0].weight, torch.finfo(storage).max * 0.505)
    apply_layerwise_upcasting(model, storage, torch.float32)
    before, state = fingerprint(model), model.state_dict()
    model.load_state_dict(state, assign=assign)
    assert fingerprint(model) == before
    state["0.weight"][0, 0] = 1
    model.load_state_dict(state, assign=assign)
    assert_same_state(model.state_dict(), state)


def test_loading_precise_weights_equals_casting_a_model_that_has_them():
    model = stored(1, dtype=torch.bfloat16)
    model.load_state_dict(net().state_dict())
    assert_same_state(model.state_dict(), stored(dtype=torch.bfloat16).state_dict())


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("wrap", [lambda m: m, lambda m: m.state_dict()], ids=["module", "state"])
def test_a_distributed_checkpoint_loads_in_place(wrap, tmp_path):
    dcp.save({"model": net().state_dict()}, checkpoint_id=tmp_path)
    dcp.load({"model": wrap(model := stored(1))}, checkpoint_id=tmp_path)
    assert torch.equal(model(batch()), stored()(batch()))
    assert fingerprint(model) == fingerprint(stored())
    gc.collect()
    assert not hasattr(getattr(torch_dist.dcp_loader(), torch_dist.DCP_LOAD), "__wrapped__")


def test_any_other_write_to_the_state_dict_must_be_loaded_before_the_weight_is_used():
    state = (model := stored()).state_dict()
    state["head.weight"][2:].zero_()
    model.load_state_dict(state)
    model(batch())
    state["head.weight"][:2].zero_()
    memory = weakref.ref(state["head.weight"].untyped_storage())
    del state
    assert memory() is None
    with pytest.raises(RuntimeError, match=r"weight was changed in a state_dict.*load_state_dict"):
        model(batch())


NAME = "layerwise_upcasting"
WRITES = {
    "data": lambda tensor: tensor.data[-1, -1].neg_(),
    "numpy": lambda tensor: tensor.numpy()[1].fill(0),
    "shared": lambda tensor: tensor.share_memory_().data.zero_(),
    "swap": lambda tensor: tensor.data.copy_(tensor.flip(0)),
}
USES = {
    "forward": lambda model, folder: model(batch()),
    "save": lambda model, folder: save(model, folder / "out"),
    "state_dict": lambda model, folder: model.state_dict(),
    "removal": lambda model, folder: HookRegistry(model).remove(NAME, recurse=True),
}


@pytest.mark.parametrize("is_kept", [True, False])
@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("use", USES)
def test_a_write_that_torch_does_not_count_is_noticed_too(use, write, is_kept, tmp_path):
    expected = (model := stored())(batch())
    state = model.state_dict()
    WRITES[write](state["head.weight"])
    if not is_kept:
        del state
    with pytest.raises(RuntimeError, match="weight was changed in a state_dict"):
        USES[use](model, tmp_path)
    assert not (tmp_path / "out").exists() and torch.equal(model(batch()), expected)


@pytest.mark.parametrize("use", USES)
def test_a_write_after_many_uses_is_noticed_at_the_next_one(use, tmp_path):
    state = (model := stored()).state_dict()
    for _ in range(9):
        model(batch())
    state["head.weight"].data.zero_()
    with pytest.raises(RuntimeError, match="weight was changed in a state_dict"):
        USES[use](model, tmp_path)


@pytest.mark.parametrize("write", [torch.Tensor.neg_, WRITES["data"]], ids=["counted", "data"])
def test_our_load_stores_an_edited_state_dict_as_load_state_dict_does(write):
    state = (model := stored()).state_dict()
    write(state["head.weight"])
    (expected := stored()).load_state_dict(state)
    load(model, state)
    assert torch.equal(model(batch()), expected(batch()))
    assert_same_state(model.state_dict(), expected.state_dict())
    write(state["head.weight"])
    with pytest.raises(RuntimeError, match="weight was changed in a state_dict"):
        model(batch())


def test_a_load_that_fails_leaves_a_write_lost():
    state = (model := stored()).state_dict()
    state["head.weight"].neg_()
    with pytest.raises(WeightsError, match="unused"):
        load(model, state | {"surplus": torch.ones(2)})
    with pytest.raises(RuntimeError, match="weight was changed in a state_dict"):
        model(batch())


def test_nothing_is_hashed_once_the_state_dict_is_gone(monkeypatch):
    expected = (model := stored())(batch())
    model.state_dict()
    monkeypatch.delattr(copies, "hash_of")
    assert torch.equal(model(batch()), expected)


def test_a_write_through_an_alias_that_outlives_the_state_dict_is_noticed():
    alias = (model := stored()).state_dict()["head.weight"].data
    memory = weakref.ref(alias.zero_().untyped_storage())
    del alias
    with pytest.raises(RuntimeError, match="weight was changed in a state_dict"):
        model(batch())
    assert memory() is None


@pytest.mark.parametrize(
    "touch", [lambda t: t.lerp_(t.clone(), 0.1), lambda t: t.untyped_storage().resize_(0)]
)
def test_writing_the_same_values_or_freeing_a_copy_is_no_lost_write(touch):
    state = (model := stored()).state_dict()
    touch(state["head.weight"])
    assert torch.equal(model(batch()), stored()(batch()))
    del state
    assert_same_state(model.state_dict(), stored().state_dict())


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiled_code_notices_a_lost_write(backend):
    cast_with_twin(layer := nn.Linear(3, 2).requires_grad_(False))
    compiled = torch.compile(layer, backend=backend, fullgraph=True)
    expected = compiled(inputs := torch.ones(3, requires_grad=True))
    with torch.compiler.set_stance("fail_on_recompile"):
        layer.state_dict()  # one that is gone costs nothing
        compiled(inputs)
    with torch.inference_mode():
        state = layer.state_dict()
    (found := compiled(inputs)).sum().backward()
    assert torch.equal(found, expected)
    state["weight"].numpy().fill(0)
    with pytest.raises(RuntimeError, match="weight was changed in a state_dict"):
        compiled(inputs)
    layer.load_state_dict(state)
    assert torch.equal(compiled(inputs), layer.bias)


def test_reading_a_copy_through_numpy_or_loading_a_written_one_is_no_lost_write():
    model = stored()
    with torch.inference_mode():
        state = model.state_dict()
    assert state["head.weight"].numpy().any()
    model(batch())
    state["head.weight"].numpy().fill(0)
    model.load_state_dict(state)
    del state
    assert not model.head.weight.any()


@pytest.mark.parametrize("size", [2, 1 << 14, (1 << 19) + 6])
def test_the_hash_of_a_copy_covers_every_byte(size):
    data = torch.zeros(size + 2, dtype=torch.uint8)[2:]
    before = hash_of(data)
    for place in {0, size // 2, size - 1}:
        data[place] = 128
        assert not torch.equal(hash_of(data), before)
        data[place] = 0
    assert torch.equal(hash_of(data), before)


def test_a_meta_model_takes_its_weights_by_assignment():
    with torch.device("meta"):
        model = stored()
    model.load_state_dict(net().state_dict(), assign=True)
    assert_same_state(model.state_dict(), stored().state_dict())


def test_tied_keys_share_memory_within_one_state_dict_only():
    model = stored()
    first, second = model.state_dict(), model.state_dict()
    assert first["embed.weight"].data_ptr() == first["head.weight"].data_ptr()
    assert first["head.weight"].data_ptr() != second["embed.weight"].data_ptr()


def test_faults_are_reported_under_the_stock_keys():
    layer = nn.Linear(3, 2).requires_grad_(False)
    twin = cast_with_twin(layer)
    assert layer.load_state_dict({"extra": 1}, strict=False) == (["weight", "bias"], ["extra"])
    for bad, message in [
        (torch.ones(3, 2), "size mismatch"),
        (layer.weight_codes, "expected float"),
    ]:
        with pytest.raises(RuntimeError, match=f"cannot load weight: {message}") as raised:
            layer.load_state_dict({"weight": bad, "bias": twin.bias})
        assert "Missing" not in str(raised.value)
    assert_same_state(layer.state_dict(), twin.state_dict())


def test_the_stored_bytes_load_under_their_parameter_names():
    model, other = stored(), stored(1)
    other.load_state_dict(dict(model.named_parameters(remove_duplicate=False)))
    assert_same_state(other.state_dict(), model.state_dict())


def test_a_modules_own_hook_may_rename_the_key():
    layer = nn.Linear(3, 2, bias=False).requires_grad_(False)
    cast_with_twin(layer)
    layer.register_load_state_dict_pre_hook(
        lambda _, state, *r: state.update(weight=state.pop("w"))
    )
    layer.load_state_dict({"w": torch.ones(2, 3)})
    assert torch.equal(layer.weight, torch.ones(2, 3))
