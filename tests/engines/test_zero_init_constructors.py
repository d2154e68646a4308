"""Constructors that were written for `zero.Init`, with the block in its place."""

import random

import pytest
import torch
import torch.distributed as dist
from torch import nn

import paraminit
from paraminit import tape
from tests.engines.batched import on_ranks
from tests.engines.deepspeed_layouts import forget_groups, shared_mpu
from tests.engines.deepspeed_starts import held_by
from tests.zero import quick_deepspeed, start_engine, zero_config


def gathered(parameters, modifier_rank=None, **options):
    return quick_deepspeed().zero.GatheredParameters(parameters, modifier_rank, **options)


class Written(nn.Module):
    """`write` runs once the layers exist, which `zero.Init` has partitioned by then."""

    def __init__(self, write):
        super().__init__()
        self.first, self.second = nn.Linear(6, 5), nn.Linear(5, 6)
        with torch.no_grad():
            write(self, dist.get_rank())
        self.last = nn.Linear(6, 3)

    def forward(self, inputs):
        return self.last(self.second(self.first(inputs)))


def constant_on_rank_0(model, rank):
    with gathered(model.first.weight, 0):
        if rank == 0:
            nn.init.constant_(model.first.weight, 3.0)


def draws_on_rank_0(model, rank):
    """They move that rank's generator alone, so the later layers differ too."""
    with gathered(model.parameters(), 0):
        for parameter in model.parameters() if rank == 0 else ():
            nn.init.normal_(parameter)
    with gathered([model.second.weight], 0):
        if rank == 0:
            nn.init.orthogonal_(model.second.weight)


def state_dict_on_rank_0(model, rank):
    with gathered(model.second.parameters(), 0):
        if rank == 0:
            model.second.load_state_dict({"weight": torch.ones(6, 5), "bias": torch.arange(6.0)})


def a_row_from_each_rank(model, rank):
    for modifier in reversed(range(dist.get_world_size())):
        with gathered(model.first.weight, modifier):
            if rank == modifier:
                model.first.weight[rank] = model.first.weight[rank + 1] * 2 + torch.rand(6)


def a_write_on_the_last_rank(model, rank):
    with gathered(model.first.bias, 3):
        model.first.bias.fill_(rank)


def a_buffer_from_gathered_values(model, rank):
    constant_on_rank_0(model, rank)
    with gathered(model.first.parameters()):
        model.register_buffer("seen", model.first.weight[:, 0] + model.first.bias)


def buffers_for_each_rank(model, rank):
    model.register_buffer("own", torch.full((rank + 1,), float(rank)))
    model.register_buffer("noise", torch.rand(4), persistent=False)
    if rank == 2:
        model.register_buffer("only_here", torch.ones(2))


def parameters_from_outside_torch(model, rank):
    model.scale = nn.Parameter(torch.tensor([random.Random(rank).random()]))
    model.shift = nn.Parameter(torch.from_numpy(torch.full((3,), rank + 1.0).numpy()))


def a_gathering_that_is_turned_off(model, rank):
    with gathered(model.first.weight, 2, enabled=False):
        model.register_buffer("own", torch.tensor(rank))


def a_gathering_of_its_own_parameter(model, rank):
    model.own = nn.Parameter(torch.zeros(8))
    with gathered(model.own, 1):
        model.own.data.fill_(rank)


def a_gathering_of_a_parameter_that_replaced_a_meta_one(model, rank):
    model.loaded = nn.utils.skip_init(nn.Linear, 4, 4, bias=False)
    with gathered(model.loaded.weight, 1):
        model.loaded.weight.data.fill_(rank)


def a_gathering_of_a_parameter_that_the_script_assigned(model, rank):
    model.loaded = nn.utils.skip_init(nn.Linear, 4, 4, bias=False)
    model.loaded.weight = nn.Parameter(torch.ones(4, 4))
    with gathered(model.loaded.weight, 1):
        model.loaded.weight.data.fill_(rank)


def a_gathering_of_a_pretrained_parameter(model, rank):
    class Pretrained(nn.Linear):
        @classmethod
        def from_pretrained(cls):
            layer = cls(4, 4, bias=False)
            if not hasattr(layer.weight, "ds_id"):  # as transformers' loader does
                layer.weight = nn.Parameter(layer.weight.detach().clone())
            return layer

    model.loaded = Pretrained.from_pretrained()
    with gathered(model.loaded.weight, 1):
        model.loaded.weight.data.fill_(rank)


WRITES = [
    a_gathering_of_a_pretrained_parameter,
    a_gathering_of_a_parameter_that_replaced_a_meta_one,
    a_gathering_of_its_own_parameter,
    constant_on_rank_0,
    draws_on_rank_0,
    state_dict_on_rank_0,
    a_row_from_each_rank,
    a_write_on_the_last_rank,
    a_buffer_from_gathered_values,
    buffers_for_each_rank,
    parameters_from_outside_torch,
    a_gathering_that_is_turned_off,
]


def build(block, write, seed):
    quick_deepspeed()
    torch.manual_seed(seed)
    with block:
        return Written(write)


def under_zero_init(write, seed=0, **options):
    init = quick_deepspeed().zero.Init(
        config_dict_or_path=zero_config(3), dtype=torch.float32, **options
    )
    return build(init, write, seed)


def assert_same(model, expected, note=""):
    torch.testing.assert_close(
        held_by(model), held_by(expected), rtol=0, atol=0, msg=lambda text: f"{note}: {text}"
    )


@on_ranks(4)
def test_each_rank_holds_what_it_does_under_zero_init():
    for write in WRITES:
        for seed in (0, dist.get_rank()):
            expected, stream = under_zero_init(write, seed), torch.get_rng_state()
            model = build(paraminit.InitContext(deepspeed=zero_config(3)), write, seed)
            assert torch.equal(torch.get_rng_state(), stream)
            assert_same(model, expected, write.__name__)


@on_ranks(4)
def test_a_parameter_that_the_script_assigns_later_is_not_gathered():
    write, config = a_gathering_of_a_parameter_that_the_script_assigned, zero_config(3)
    models = build(paraminit.InitContext(deepspeed=config), write, 0), under_zero_init(write)
    for model in models:
        start_engine(model, config)
    assert_same(*models)


@on_ranks(4)
def test_a_lazy_block_and_materialize_give_the_same():
    for write in (draws_on_rank_0, a_row_from_each_rank):
        model = build(paraminit.InitContext(deepspeed=zero_config(3), lazy=True), write, 0)
        paraminit.materialize(model)
        assert_same(model, under_zero_init(write))


@on_ranks(4)
def test_a_rank_drops_a_value_that_it_was_sent_when_the_gathering_ends():
    def write(model, rank):
        a_buffer_from_gathered_values(model, rank)
        values = [getattr(node, "values", None) for node in tape.History(model.first.weight).nodes]
        assert all(each is None or each.numel() == 1 for each in values)

    build(paraminit.InitContext(deepspeed=zero_config(3)), write, 0)


@on_ranks(4)
def test_a_parameter_that_is_gathered_for_a_modules_forward_is_registered_with_it():
    def write(model, rank):
        with gathered(model.first.bias, fwd_module=model.second):
            pass

    model = build(paraminit.InitContext(deepspeed=zero_config(3)), write, 0)
    assert [id(p) for _, p in model.second.ds_external_parameters()] == [id(model.first.bias)]


@on_ranks(4)
def test_the_first_ranks_write_reaches_every_slice_under_autotp():
    forget_groups()
    rule = {"patterns": [r".*first\.weight"], "partition_type": "column"}
    rules = {"use_default_specs": False, "layer_specs": [rule]}
    config = zero_config(3) | {"tensor_parallel": {"autotp_size": 2, "partition_config": rules}}
    model = build(paraminit.InitContext(deepspeed=config), constant_on_rank_0, 0)
    start_engine(model, config)
    assert model.first.weight.ds_numel < 30
    assert held_by(model)["first.weight"].unique().tolist() == [3.0]
    forget_groups()


@on_ranks(4)
def test_group_takes_the_place_of_the_data_parallel_group():
    def write(model, rank):
        with gathered(model.first.weight, 1):
            model.first.weight.fill_(rank)

    group, seed = shared_mpu().data, dist.get_rank() % 2
    model = build(paraminit.InitContext(deepspeed=zero_config(3), group=group), write, seed)
    assert_same(model, under_zero_init(write, seed, data_parallel_group=group))
    assert model.first.weight.ds_process_group is group


@on_ranks(4)
def test_partitions_over_ranks_that_the_mpu_keeps_apart_are_refused():
    model = build(paraminit.InitContext(deepspeed=zero_config(3)), lambda *_: None, 0)
    with pytest.raises(ValueError, match=r"first\.weight was partitioned over .* Pass group="):
        quick_deepspeed().initialize(model=model, config=zero_config(3), mpu=shared_mpu())


@on_ranks(4)
def test_other_parameters_on_one_rank_are_named():
    def write(model, rank):
        model.extra = nn.Parameter(torch.ones(3 if rank == 2 else 2))

    with pytest.raises(paraminit.RankMismatchError, match=r"rank 2 .* extra \(.* shape \(3,\)"):
        build(paraminit.InitContext(deepspeed=zero_config(3)), write, 0)


@on_ranks(4)
def test_a_failure_before_or_after_a_gathering_stops_every_rank():
    for gatherings_before in (0, 1):

        def write(model, rank, before=gatherings_before):
            for number in range(2):
                if rank == 1 and number == before:
                    raise KeyError("a typo")
                constant_on_rank_0(model, rank)

        with pytest.raises(KeyError if dist.get_rank() == 1 else RuntimeError, match="a typo"):
            build(paraminit.InitContext(deepspeed=zero_config(3)), write, 0)
