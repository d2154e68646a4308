"""Each use of stack frames still finds the code that it looks for."""

import inspect
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

from paraminit import NotMaterializedError, materialize, tape
from paraminit._compat import frames
from tests.oracle import lazily, plainly

RANK, WORLD_SIZE = 37, 64


@pytest.fixture
def mesh():
    dist.init_process_group("fake", rank=RANK, world_size=WORLD_SIZE, store=FakeStore())
    yield init_device_mesh("cpu", (WORLD_SIZE,))
    dist.destroy_process_group()


def test_the_number_of_names_that_unpack_a_tuple_is_seen():
    seen = []

    class Pair(tuple):
        def __iter__(self):
            seen.append(frames.count_being_unpacked())
            return super().__iter__()

    for _ in range(100):  # Python specializes code that it has run often
        first, second = Pair((1, 2))
        assert list(Pair((1, 2))) == [first, second]
    assert seen == [2, None] * 100


def linear():
    return nn.Linear(4, 2 * WORLD_SIZE, bias=False)


def results_of(name, results):
    """Collect what a function returns, without putting a frame between it and its caller."""

    def profile(frame, event, value):
        if event == "return" and frame.f_code is getattr(frames, name).__code__:
            results.append(value)

    return profile


def test_fsdp2_makes_only_the_chunks_that_it_reads(mesh):
    model, results = lazily(linear), []
    sys.setprofile(results_of("chunks_that_fsdp_reads", results))
    try:
        fully_shard(model, mesh=mesh, reshard_after_forward=8)
    finally:
        sys.setprofile(None)
    assert len(results) == 2 and None not in results, "FSDP2's code or variables have moved"
    made = [[i for i, chunk in enumerate(chunks) if chunk is not None] for chunks in results]
    assert made == [[0, RANK], [0, RANK % 8]]
    materialize(model)
    assert torch.equal(model.weight.to_local(), plainly(linear).weight.chunk(WORLD_SIZE)[RANK])


def test_fsdp2_cuts_a_shard_past_the_dispatcher(mesh):
    model, results = lazily(linear), []
    sys.setprofile(results_of("is_fsdp2_cutting", results))
    try:
        fully_shard(model, mesh=mesh)
        cutting = results.copy()
        with torch.no_grad():
            model.weight.to_local().view(-1)
    finally:
        sys.setprofile(None)
    assert cutting == [True] * 6, "FSDP2's code has moved"
    assert results[6:] == [False]


def test_distribute_tensor_copies_locally(mesh):
    whole = plainly(linear).weight
    for placement, expected in [(Shard(0), whole.chunk(WORLD_SIZE)[RANK]), (Replicate(), whole)]:
        part = distribute_tensor(lazily(linear).weight.detach(), mesh, [placement]).to_local()
        out = torch.empty(part.shape)
        tape.source_of(part).read((), out)
        assert torch.equal(out, expected)


def test_shards_are_told_from_other_copies(mesh):
    model = lazily(linear)
    weight = model.weight
    weight.clone()
    assert not tape.was_sharded(weight)
    fully_shard(model, mesh=mesh)
    assert tape.was_sharded(weight)


def test_stock_wrappers_are_recognised(mesh):
    with pytest.raises(NotMaterializedError, match="cannot wrap"):
        nn.parallel.DistributedDataParallel(lazily(linear))
    with pytest.raises(NotMaterializedError, match="cannot wrap"):
        FullyShardedDataParallel(lazily(linear), device_id=torch.device("cpu"))


def test_fsdp1_marks_the_modules_that_it_flattens(mesh):
    claims = []

    class Watched(nn.Linear):
        def __setattr__(self, name, value):
            claims.append(frames.is_fsdp1_claim(name))
            super().__setattr__(name, value)

    module = Watched(4, 4)
    module._is_fsdp_managed_module = False
    assert not any(claims)
    FullyShardedDataParallel(module, device_id=torch.device("cpu"), use_orig_params=True)
    assert any(claims)


def test_a_new_parameter_calls_detach_with_its_arguments_in_reach():
    seen = []

    class Watched(torch.Tensor):
        def detach(self):
            seen.append(frames.arguments_of_new_parameter(1))
            return super().detach()

    data = torch.zeros(1).as_subclass(Watched)
    data.detach()
    nn.Parameter(data)
    assert seen[0] is None and seen[1][0] is nn.Parameter and seen[1][1] is data


def test_a_constructor_is_found_only_while_it_runs():
    class Inner:
        def __init__(self):
            self.frame = frames.constructor_of(self)
            assert frames.is_running(self.frame)

    class Outer(Inner):
        def __init__(self):
            super().__init__()

    built = Outer()
    assert built.frame.f_code is Outer.__init__.__code__
    assert not frames.is_running(built.frame) and frames.constructor_of(built) is None


def test_a_draw_is_attributed_to_the_line_that_called_torch():
    with tape.record():
        layer, line = nn.Linear(2, 2), inspect.currentframe().f_lineno
    assert tape.History(layer.weight).origin().site == (__file__, line)


def test_warnings_skip_the_frames_of_paraminit():
    inside = {"__name__": "paraminit.example", "frames": frames}
    assert frames.depth_of_caller() == 1
    assert eval("frames.depth_of_caller()", inside) == 2


def test_a_compiled_function_runs_compiled_and_the_recording_resumes_even_if_it_raises():
    def fail(*_):
        assert type(torch.ones(2)) is torch.Tensor
        raise ZeroDivisionError

    compiled = torch.compile(lambda x: x + 1, backend=lambda graph, inputs: fail)
    with tape.record():
        with pytest.raises(ZeroDivisionError):
            compiled(torch.ones(2))
        assert tape.is_pending(torch.ones(2))


def test_a_module_that_is_being_run_counts_as_an_import():
    exec("count = frames.imports_under_way()", inside := {"frames": frames})
    assert inside["count"] == frames.imports_under_way() + 1
