"""What must not be resumed is refused before anything changes."""

import itertools

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import get_state_dict

import paraminit
from tests.resuming.common import assert_refused, layers, snapshot, started, train

KINDS = ("SGD", "Adam", "AdamW", "RAdam", "NAdam", "Adamax", "RMSprop", "Adagrad", "Adadelta")


def save_as_torch_does(path, model, optimizer):
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)
    return path


def test_no_optimizer_takes_the_state_of_another(tmp_path):
    def make(kind):
        return started(lambda parameters: getattr(optim, kind)(parameters, weight_decay=0.1))

    for kind in KINDS:
        model, optimizer = make(kind)
        save_as_torch_does(tmp_path / f"{kind}.pt", model, optimizer)
        paraminit.save(model, tmp_path / kind, optimizer=optimizer)
    for saved, live in itertools.permutations(KINDS, 2):
        for checkpoint in (tmp_path / saved, tmp_path / f"{saved}.pt"):
            assert_refused(*make(live), checkpoint, f"its optimizer is not this {live}")


@pytest.mark.parametrize(
    ("model", "match"),
    [
        (layers(depth=4), "2 that this optimizer trains, and the saved one did not: 3.weight"),
        (layers(depth=2), "2 that the saved optimizer trained, and this one does not: 2.weight"),
        (layers(width=6), r"another model: 0.weight is \(5, 5\), not \(6, 6\)"),
    ],
)
def test_another_model_is_refused(model, match, tmp_path):
    saved, optimizer = started()
    paraminit.save(saved, tmp_path, optimizer=optimizer)
    assert_refused(model, optim.AdamW(model.parameters()), tmp_path, match)


def test_wrong_arguments_name_their_fix(tmp_path):
    model, optimizer = started()
    paraminit.save(model, tmp_path, optimizer=optimizer)
    with pytest.raises(ValueError, match="no parameter of this model"):
        paraminit.save(layers(), tmp_path, optimizer=optimizer)
    with pytest.raises(TypeError, match="takes one optimizer, not a list"):
        paraminit.load(model, tmp_path, optimizer=[optimizer])
    with pytest.raises(TypeError, match="takes a file or a folder"):
        paraminit.load(model, model.state_dict(), optimizer=optimizer)
    with pytest.raises(ValueError, match="no rename="):
        paraminit.load(model, tmp_path, optimizer=optimizer, rename={})
    assert_refused(model, optimizer, tmp_path / "none", "no such file", FileNotFoundError)
    with paraminit.InitContext(lazy=True):
        lazy = layers()
    with pytest.raises(paraminit.NotMaterializedError, match="materialize"):
        paraminit.load(lazy, tmp_path, optimizer=optim.AdamW(lazy.parameters()))


class Wrapper(optim.SGD):
    def __init__(self, parameters):
        super().__init__(parameters)
        self.inner = optim.Adam(self.param_groups[0]["params"])


class Counting(optim.SGD):
    def __init__(self, parameters):
        super().__init__(parameters)
        self.state["k"] = 3


class Extended(optim.SGD):
    def state_dict(self):
        return super().state_dict() | {"averages": []}


@pytest.mark.parametrize(
    ("make", "match"), [(Wrapper, "another optimizer"), (Counting, "'k'"), (Extended, "'averages'")]
)
def test_an_optimizer_with_state_outside_its_parameters_is_not_saved_in_part(make, match, tmp_path):
    model, optimizer = started(make, steps=0)
    with pytest.raises(ValueError, match=f"holds {match}"):
        paraminit.save(model, tmp_path, optimizer=optimizer)
    assert list(tmp_path.iterdir()) == []


class Packing(optim.Adam):
    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)


def test_a_state_dict_is_not_read_past_the_optimizer_s_own_loader(tmp_path):
    model, optimizer = started(Packing)
    path = save_as_torch_does(tmp_path / "last.pt", model, optimizer)
    assert_refused(model, optimizer, path, "Packing has a load_state_dict of its own")


def by_rank_of_tensor(model):
    return [{"params": [p for p in model.parameters() if p.ndim == n]} for n in (2, 1)]


def reversed_layers(model):
    return [parameter for layer in model[::-1] for parameter in layer.parameters()]


@pytest.mark.parametrize(
    ("before", "after", "is_of_trainer", "refusal"),
    [
        (nn.Module.parameters, nn.Module.parameters, False, None),
        (by_rank_of_tensor, by_rank_of_tensor, False, None),
        (by_rank_of_tensor, nn.Module.parameters, True, None),
        (nn.Module.named_parameters, reversed_layers, False, None),
        (by_rank_of_tensor, nn.Module.parameters, False, "are not this optimizer's"),
        (nn.Module.parameters, reversed_layers, False, "fit both"),
        (lambda m: [{"params": x.parameters()} for x in m], nn.Module.parameters, True, "are not"),
    ],
)
def test_numbered_state_is_taken_only_with_one_reading(
    before, after, is_of_trainer, refusal, tmp_path
):
    model, new = layers(), layers(1)
    train(model, optimizer := optim.AdamW(before(model)))
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    torch.save(optimizer.state_dict(), tmp_path / "optimizer.pt")
    if is_of_trainer:
        (tmp_path / "trainer_state.json").write_text("{}")
    other = optim.AdamW(after(new))
    if refusal:
        assert_refused(new, other, tmp_path, f"numbers and no names, and .*{refusal}")
    else:
        paraminit.load(new, tmp_path, optimizer=other)
        assert snapshot(new, other) == snapshot(model, optimizer)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_one_file_or_one_distributed_checkpoint_may_hold_both_parts(tmp_path):
    model, optimizer = started()
    weights, state = get_state_dict(model, optimizer)
    dcp.save({"app": {"model": weights, "optim": state}}, checkpoint_id=tmp_path / "dcp")
    for checkpoint in (tmp_path / "dcp", save_as_torch_does(tmp_path / "a.pt", model, optimizer)):
        new, other = started(seed=1, steps=0)
        paraminit.load(new, checkpoint, optimizer=other)
        assert snapshot(new, other) == snapshot(model, optimizer)


def test_two_states_in_one_folder_are_refused(tmp_path):
    model, optimizer = started()
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    for name in ("optimizer.pt", "optimizer.bin"):
        torch.save(optimizer.state_dict(), tmp_path / name)
    assert_refused(model, optimizer, tmp_path, "two optimizers' states")
