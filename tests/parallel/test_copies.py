"""The parameters that tensor parallelism leaves whole."""

import gc
import weakref
from functools import partial

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import parallelize_module

from paraminit import RankMismatchError, prepare
from tests.oracle import lazily, plainly, whole
from tests.ranks import run_cases, run_ranks
from tests.recipe import layouts

SPLIT = {"sharding": {"tensor_parallel": 2}}
TOKENS = torch.arange(16).view(2, 8)


def qwen3():
    return layouts.causal("qwen3", head_dim=8, num_hidden_layers=1)


def backward(model, tokens=TOKENS):
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    return loss


def assert_accumulates_as_one_process(model, plain):
    for is_synced in (False, False, True, False, True):
        model.set_requires_gradient_sync(is_synced)
        backward(model)
        backward(plain)
    found = {name: whole(p.grad) for name, p in model.named_parameters()}
    torch.testing.assert_close(found, {name: p.grad for name, p in plain.named_parameters()})


def accumulating(config):
    plain = plainly(qwen3)
    assert_accumulates_as_one_process(prepare(lazily(qwen3), SPLIT | config), plain)


def accumulating_after_transformers_split(folder):
    if dist.get_rank() == 0:
        plainly(qwen3).save_pretrained(folder)
    dist.barrier()
    load = partial(transformers.Qwen3ForCausalLM.from_pretrained, folder)
    model = prepare(lazily(lambda: load(distributed_config={"tp_size": 2})), {})
    assert_accumulates_as_one_process(model, load())


def test_a_model_that_transformers_has_split_accumulates_as_one_process(tmp_path):
    run_ranks(2, accumulating_after_transformers_split, tmp_path)


@pytest.mark.slow
def test_compiled_blocks_accumulate_as_one_process():
    compiled = {"compile": {"backend": "aot_eager", "fullgraph": True}, "checkpointing": True}
    run_ranks(2, accumulating, compiled)


def own():
    return prepare(lazily(layouts.Own), SPLIT, tp_plan=layouts.tp_plan())


def own_split_by_its_user():
    model, mesh = lazily(layouts.Own), init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    return prepare(parallelize_module(model, mesh["tp"], layouts.tp_plan()), {})


def adam(model):
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-2)


def step(model, optimizer, tokens=TOKENS):
    backward(model, tokens)
    optimizer.step()
    optimizer.zero_grad()


def assert_copies_are_equal(parameter):
    copies = [None] * dist.get_world_size()
    dist.all_gather_object(copies, parameter.detach().to_local())
    assert torch.equal(copies[0], copies[1]) and torch.equal(copies[2], copies[3])


def lora_seeded_apart(at_step):
    build = partial(layouts.with_lora, lora_dropout=0.1, init_lora_weights=True)
    model = prepare(lazily(lambda: build(qwen3())), SPLIT).train()
    optimizer = adam(model)
    torch.manual_seed(0)
    for _ in range(at_step):
        step(model, optimizer)
    torch.manual_seed(dist.get_rank())
    with pytest.raises(RankMismatchError, match=r"lora_.* different gradients"):
        for _ in range(2):  # while lora_B is zero, lora_A has no gradient
            step(model, optimizer)
    assert_copies_are_equal(model.model.model.layers[0].self_attn.q_proj.lora_A.default.weight)


def rounded_differently(make, call):
    model = make()
    optimizer, weight = adam(model), model.head.weight

    def closure():
        optimizer.zero_grad()
        backward(model)
        weight.grad.to_local().add_(torch.randn_like(weight.to_local()), alpha=1e-6)

    torch.manual_seed(dist.get_rank())
    for _ in range(3):
        call(optimizer, closure)
    assert_copies_are_equal(weight)


def a_late_mistake(mistake, message):
    model = own()
    optimizer = adam(model)
    for _ in range(3):
        step(model, optimizer)
    with pytest.raises(RankMismatchError, match=message):
        step(model, optimizer, mistake(model) if dist.get_rank() == 3 else TOKENS)


def edit(model):
    model.head.bias.data.to_local()[0] += 1e-6
    return TOKENS


def rounded_both_ways():
    weight = (model := own()).head.weight
    backward(model)
    if dist.get_rank() % 2:
        weight.grad.to_local().view(torch.int32)[0, :2] += torch.tensor([1, -1])
    adam(model).step()
    assert_copies_are_equal(weight.grad)


def not_a_number_on(rank):
    model = own()
    backward(model)
    if dist.get_rank() == rank:
        model.head.bias.grad.to_local()[0] = torch.nan
    with pytest.raises(RankMismatchError, match=r"\(head.bias\) have different gradients"):
        adam(model).step()


def with_assigned_parameters():
    model = own_split_by_its_user()
    model.load_state_dict({k: v.clone() for k, v in model.state_dict().items()}, assign=True)
    return model


def unfrozen_later():
    frozen = lazily(layouts.Own).requires_grad_(False)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    model = prepare(parallelize_module(frozen, mesh["tp"], layouts.tp_plan()), {})
    return model.requires_grad_()


def updated_without_an_optimizer(make=own_split_by_its_user):
    model = make()
    with pytest.raises(RankMismatchError, match="different values"):
        for _ in range(2):
            backward(model, TOKENS + dist.get_rank())
            with torch.no_grad():
                model.head.weight -= model.head.weight.grad


def other_optimizers_and_dropped_models():
    model = own()
    if dist.get_rank() == 0:  # this would hang if it were checked
        adam(torch.nn.Linear(1, 1)).step()
    step(model, adam(model))
    head = weakref.ref(model.head)
    del model
    gc.collect()
    assert head() is None


def cases():
    return {
        "accumulating": partial(accumulating, {}),
        "accumulating with recomputation": partial(accumulating, {"checkpointing": True}),
        "LoRA seeded apart": partial(lora_seeded_apart, 0),
        "LoRA seeded apart later": partial(lora_seeded_apart, 3),
        "rounding": partial(rounded_differently, own, lambda o, f: (f(), o.step())),
        "rounding in a closure": partial(rounded_differently, own, lambda o, f: o.step(f)),
        "rounding in the user's split": partial(
            rounded_differently, own_split_by_its_user, lambda o, f: o.step(closure=f)
        ),
        "another batch": partial(a_late_mistake, lambda _: TOKENS + 1, "They share a batch"),
        "an edit": partial(a_late_mistake, edit, r"\(head.bias\) have different values"),
        "no optimizer": updated_without_an_optimizer,
        "rounding that cancels in a sum": rounded_both_ways,
        "NaN on the first rank alone": partial(not_a_number_on, 0),
        "NaN on another rank alone": partial(not_a_number_on, 1),
        "assigned parameters": partial(updated_without_an_optimizer, with_assigned_parameters),
        "unfrozen later": partial(updated_without_an_optimizer, unfrozen_later),
        "other optimizers and dropped models": other_optimizers_and_dropped_models,
    }


@pytest.fixture(scope="module")
def failures():
    return run_cases(4, cases)


@pytest.mark.parametrize("case", cases())
def test_copies_train_as_one_or_all_ranks_raise(case, failures):
    assert failures[case] is None, failures[case]
