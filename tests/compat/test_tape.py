"""What the tape assumes of torch's private API."""

import inspect

import pytest
import torch
from torch import nn
from torch.distributed.tensor import _collective_utils

from paraminit import tape
from paraminit._compat import torch_ops, torch_settings, torch_tensor
from paraminit.base.views import View

aten = torch.ops.aten


def test_a_wrapper_has_metadata_and_refuses_its_pointer():
    view = View((2, 3), (1, 4), 5)
    tensor = torch_tensor.make_wrapper(tape.Placeholder, view, torch.half, torch.device("cpu"))
    with torch_ops.no_torch_function():
        assert torch_tensor.true_view(tensor) == view
        with pytest.raises(RuntimeError, match="data pointer"):
            torch.Tensor.data_ptr(tensor)


def test_swap_works_despite_views_and_keeps_hooks():
    tensor = nn.Parameter(torch.zeros(2))
    view = tensor[:1]
    tensor.register_hook(lambda grad: grad * 2)
    torch_tensor.swap(tensor, nn.Parameter(torch.ones(3)))
    tensor.sum().backward()
    assert tensor.grad.tolist() == [2, 2, 2] and view.tolist() == [0]


def test_assigning_data_asks_the_placeholder_first():
    with tape.record():
        placeholder = torch.ones(3)
    real = torch.zeros(1)
    real.data = placeholder
    assert not tape.is_pending(placeholder)  # or the next line would read a null pointer
    assert real.tolist() == [1, 1, 1]


def test_assigning_data_does_not_free_the_tensor_that_the_setter_borrowed():
    with tape.record():
        placeholder = torch.ones(3)
    borrowed = placeholder._cdata
    torch.zeros(1).data = placeholder
    with torch_ops.no_torch_function():
        assert placeholder._cdata == borrowed


def test_plain_torch_shuts_out_modes_and_autocast():
    with torch.device("meta"), torch.autocast("cpu"), tape.record(), torch_ops.plain_torch():
        result = torch.ones(2, 2) @ torch.ones(2, 2)
    assert (type(result), result.dtype, result.is_cpu) == (torch.Tensor, torch.float32, True)


def test_composite_operators_are_told_apart():
    assert torch_ops.is_composite(aten.linear.default)
    assert not torch_ops.is_composite(aten.addmm.default)


def test_empty_like_has_the_cpu_strides():
    tensor = torch.empty(3, 1, 4, 6).permute(3, 1, 0, 2)[::2]
    meta = torch.empty_strided(tensor.shape, tensor.stride(), device="meta")
    assert torch_ops.empty_like(meta, None).stride() == torch.empty_like(tensor).stride()


def test_distribute_tensor_sends_through_the_functions_that_we_look_for():
    scatter = inspect.signature(_collective_utils.mesh_scatter).parameters
    assert {"scatter_list", "mesh", "mesh_dim"} <= set(scatter)
    assert "tensor" in inspect.signature(_collective_utils.mesh_broadcast).parameters


def test_each_setting_can_be_changed_and_put_back():
    before = torch_settings.current()
    others = {torch.float32: torch.float64, "ieee": "tf32", "tf32": "ieee"}
    flipped = tuple(
        not v if type(v) is bool else v + 1 if type(v) is int else others[v] for v in before
    )
    # Few processors allow float16 reductions, so that flag stays.
    flipped = (*flipped[:8], before[8], *flipped[9:])
    with torch_settings.applied(flipped):
        assert torch_settings.current() == flipped
    assert torch_settings.current() == before


def test_schemas_tell_sizes_from_other_numbers():
    assert torch_ops.integer_arguments(aten.topk.default) == {"k", "dim"}
    assert torch_ops.integer_arguments(aten.linalg_vector_norm.default) == {"dim"}
    assert torch_ops.out_variant(aten.add.Tensor) is aten.add.out


def test_a_fake_mode_inside_a_block_draws_nothing():
    from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

    state = torch.get_rng_state()
    with tape.record(), FakeTensorMode():
        assert isinstance(torch.empty(32).normal_(), FakeTensor)
    assert torch.equal(torch.get_rng_state(), state)


def test_plain_torch_leaves_inference_mode_as_it_found_it():
    def keys():
        return repr(torch._C._dispatch_tls_local_exclude_set())

    with torch.inference_mode():
        before = keys()
        with torch_ops.plain_torch():
            assert not torch.is_inference_mode_enabled()
        assert keys() == before and torch.is_inference_mode_enabled()
