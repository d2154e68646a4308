import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from paraminit import InitContext, NoEffectWarning, is_lazy, materialize, replace_module_classes
from tests.ranks import run_ranks


class Copy(nn.Linear):
    pass


def to_copy(old, index):
    new = Copy(old.in_features, old.out_features, bias=old.bias is not None)
    new.load_state_dict(old.state_dict())
    return new


class Adapted(nn.Module):
    def __init__(self, base, index=0):
        super().__init__()
        self.base = base
        self.extra = nn.Linear(base.in_features, base.out_features)


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.Sequential(nn.Linear(4, 2)))


def adam(model):
    groups = [[(n, p) for n, p in model.named_parameters() if p.ndim == d] for d in (2, 1)]
    return torch.optim.AdamW([{"params": groups[0]}, {"params": groups[1], "weight_decay": 0}])


def step(model, optimizer):
    optimizer.zero_grad()
    model(torch.arange(3.0).to(model[0].weight)).square().sum().backward()
    optimizer.step()


def grouped(model, optimizer):
    names = {p: name for name, p in model.named_parameters()}
    return [[names[p] for p in group["params"]] for group in optimizer.param_groups]


def test_policies_see_modules_in_model_order_and_may_decline():
    model, offered = mlp(), []
    first, last = model[0], model[2][0]

    def policy(module, index):
        offered.append((module, index))
        return to_copy(module, index) if index else None

    replaced = replace_module_classes(model, {nn.Linear: policy})
    assert offered == [(first, 0), (last, 1)]
    assert replaced == {last: model[2][0]}
    assert (type(model[0]), type(model[2][0])) == (nn.Linear, Copy)


@given(st.recursive(st.integers(0, 3), lambda trees: st.lists(trees, max_size=4), max_leaves=10))
def test_shared_modules_stay_shared(tree):
    pool = [nn.Linear(1, 1) for _ in range(4)]

    def build(tree):
        return pool[tree] if isinstance(tree, int) else nn.Sequential(*map(build, tree))

    model = build([0, tree])
    before = dict(model.named_modules(remove_duplicate=False))
    replaced = replace_module_classes(model, {nn.Linear: Adapted})
    assert set(replaced) == set(before.values()) & set(pool)
    for name, old in before.items():
        assert model.get_submodule(name) is replaced.get(old, old)
    assert all(new.base is old for old, new in replaced.items())


def test_a_shared_module_is_replaced_inside_another_replacement_too():
    shared = nn.Linear(2, 2)
    model = nn.ModuleList([nn.Sequential(shared), shared])
    policies = {nn.Sequential: lambda old, _: nn.ModuleList(old), nn.Linear: to_copy}
    replace_module_classes(model, policies)
    assert type(model[1]) is Copy and model[0][0] is model[1]


def test_training_goes_on_exactly_as_without_surgery():
    plain, model = mlp(), mlp()
    runs = [(plain, adam(plain)), (model, adam(model))]
    for run in runs * 2:
        step(*run)
    replace_module_classes(model, {nn.Linear: to_copy}, runs[1][1])
    for run in runs * 2:
        step(*run)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    expected, actual = (optimizer.state_dict() for _, optimizer in runs)
    assert actual["param_groups"] == expected["param_groups"]
    torch.testing.assert_close(actual["state"], expected["state"], rtol=0, atol=0)


def test_state_follows_a_new_dtype_and_is_dropped_with_the_shape():
    model = mlp()
    optimizer = adam(model)
    step(model, optimizer)
    policies = {
        nn.Linear: lambda old, index: nn.Linear(4, 5) if index else to_copy(old, 0).double(),
        nn.LayerNorm: lambda *_: nn.Identity(),
    }
    replace_module_classes(model, policies, [optimizer])
    assert grouped(model, optimizer) == [["0.weight", "2.0.weight"], ["0.bias", "2.0.bias"]]
    assert set(optimizer.state) == set(model[0].parameters())
    step(model.double(), optimizer)
    assert optimizer.state[model[0].weight]["step"] == 2


def test_added_parameters_join_the_nearest_group_of_their_kind():
    model = mlp()
    model[0].requires_grad_(False)
    optimizers = adam(model[:2]), adam(model[2])
    replace_module_classes(model, {nn.Linear: Adapted}, optimizers)
    assert grouped(model, optimizers[1]) == [
        ["2.0.base.weight", "2.0.extra.weight"],
        ["2.0.base.bias", "2.0.extra.bias"],
    ]
    assert grouped(model, optimizers[0])[0] == ["0.base.weight", "0.extra.weight"]
    assert optimizers[0].param_groups[0]["param_names"] == ["0.weight", "0.extra.weight"]


def test_a_tied_parameter_that_is_still_used_stays_in_the_optimizer():
    model = nn.Sequential(nn.Embedding(4, 4), nn.Linear(4, 4, bias=False))
    model[1].weight = model[0].weight
    optimizer = torch.optim.SGD(model.parameters())
    replace_module_classes(model, {nn.Linear: to_copy}, optimizer)
    assert grouped(model, optimizer) == [["0.weight", "1.weight"]]


def test_replacements_take_over_eval_mode():
    model = mlp()
    model[2].eval()
    replace_module_classes(model, {nn.Linear: Adapted})
    assert model[0].extra.training and not any(m.training for m in model[2].modules())


@pytest.mark.parametrize(
    ("second", "error"), [(lambda: 1 / 0, ZeroDivisionError), (lambda: "layer", TypeError)]
)
def test_nothing_changes_if_a_policy_fails(second, error):
    model = mlp()
    optimizer = adam(model)
    modules, groups, state = list(model.modules()), grouped(model, optimizer), torch.get_rng_state()
    policies = {nn.Linear: lambda old, index: second() if index else to_copy(old, index)}
    with pytest.raises(error):
        replace_module_classes(model, policies, optimizer)
    assert list(model.modules()) == modules and grouped(model, optimizer) == groups
    assert torch.equal(torch.get_rng_state(), state)


def test_the_root_is_not_passed_over_in_silence():
    with pytest.raises(ValueError, match="the model itself"):
        replace_module_classes(nn.Linear(2, 2), {nn.Linear: to_copy})


def test_warnings_tell_of_no_match_and_of_hooks_left_behind():
    model = mlp()
    with pytest.warns(NoEffectWarning, match="Conv2d"):
        assert replace_module_classes(model, {nn.Conv2d: to_copy}) == {}
    model[2][0].register_forward_hook(print)
    with pytest.warns(UserWarning, match=r"hooks on 2\.0 stay"):
        replace_module_classes(model, {nn.Linear: to_copy})


@pytest.mark.filterwarnings("error")
def test_hooks_that_come_along_cause_no_warning():
    model = mlp()
    model[0].register_forward_hook(print)
    assert len(replace_module_classes(model, {nn.Linear: lambda m, _: copy.deepcopy(m)})) == 2
    assert len(replace_module_classes(model, {nn.Linear: Adapted})) == 2


@pytest.mark.filterwarnings("error")
def test_a_lazy_model_stays_lazy_and_gets_the_same_weights():
    expected = mlp()
    replace_module_classes(expected, {nn.Linear: to_copy, nn.LayerNorm: lambda *_: nn.PReLU()})
    state = torch.get_rng_state()
    step(expected, adam(expected))

    with InitContext(lazy=True):
        model = mlp()
    optimizer = adam(model)
    with InitContext(lazy=True):
        policies = {nn.Linear: to_copy, nn.LayerNorm: lambda *_: nn.PReLU()}
        replace_module_classes(model, policies, optimizer)
    assert all(map(is_lazy, model.parameters())) and torch.equal(torch.get_rng_state(), state)
    materialize(model)
    step(model, optimizer)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


def replace_after_distributing():
    from torch.distributed.fsdp import fully_shard

    for model in (
        fully_shard(mlp()),
        fully_shard(mlp())[2],
        nn.parallel.DistributedDataParallel(mlp()),
    ):
        with pytest.raises(ValueError, match="Replace modules before FSDP"):
            replace_module_classes(model, {nn.Linear: Adapted})


def test_a_distributed_model_is_refused():
    run_ranks(1, replace_after_distributing)
