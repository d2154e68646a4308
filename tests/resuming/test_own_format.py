"""`save(optimizer=)` and `load(optimizer=)` in one process."""

import functools
import json
import logging
import math
import os
from collections import Counter

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import optim

import paraminit
from paraminit.resuming import own_format
from paraminit.resuming.request import Request
from paraminit.resuming.restore import restore
from paraminit.weights.files import FileTensor
from tests.engines import jobs
from tests.resuming import jobs as resumed
from tests.resuming.common import Factored, assert_refused, layers, snapshot, started, train

OPTIMIZERS = {
    "AdamW": optim.AdamW,
    "fused Adam": functools.partial(optim.Adam, fused=True, amsgrad=True),
    "SGD": functools.partial(optim.SGD, lr=0.1),
    "SGD with momentum": functools.partial(optim.SGD, momentum=0.9),
    "RMSprop": functools.partial(optim.RMSprop, centered=True, momentum=0.5),
    **{name: getattr(optim, name) for name in ("NAdam", "RAdam", "Adamax", "ASGD", "Rprop")},
    **{name: getattr(optim, name) for name in ("Adagrad", "Adadelta", "Adafactor")},
    "transformers' Adafactor": transformers.optimization.Adafactor,
    "Factored": Factored,
}


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("steps_before_load", [0, 1])
def test_every_optimizer_goes_on_bit_for_bit(name, steps_before_load, tmp_path):
    model, optimizer = started(OPTIMIZERS[name])
    paraminit.save(model, tmp_path, optimizer=optimizer)
    new = started(OPTIMIZERS[name], seed=1, steps=steps_before_load)
    paraminit.load(new[0], tmp_path, optimizer=new[1])
    assert snapshot(*new) == snapshot(model, optimizer)
    assert torch.equal(train(*new), train(model, optimizer))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_so_does_every_optimizer_from_its_own_state_dict(name, tmp_path):
    model, optimizer = started(OPTIMIZERS[name])
    torch.save({"model": model.state_dict(), "optim": optimizer.state_dict()}, tmp_path / "last.pt")
    new = started(OPTIMIZERS[name], seed=1, steps=0)
    paraminit.load(new[0], tmp_path / "last.pt", optimizer=new[1])
    assert snapshot(*new) == snapshot(model, optimizer)


@pytest.mark.slow
def test_8_bit_adam_goes_on_from_either_format(tmp_path):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    make = functools.partial(bitsandbytes.optim.AdamW8bit, min_8bit_size=10)
    model, optimizer = started(make)
    paraminit.save(model, tmp_path / "ours", optimizer=optimizer)
    torch.save({"model": model.state_dict(), "optim": optimizer.state_dict()}, tmp_path / "last.pt")
    expected = train(model, optimizer)
    for name in ("ours", "last.pt"):
        model, optimizer = started(make, seed=1, steps=0)
        paraminit.load(model, tmp_path / name, optimizer=optimizer)
        assert torch.equal(train(model, optimizer), expected)


def test_a_save_before_the_first_step_takes_the_state_away(tmp_path):
    model, optimizer = started(steps=0)
    paraminit.save(model, tmp_path, optimizer=optimizer)
    later = started(seed=1)
    paraminit.load(later[0], tmp_path, optimizer=later[1])
    assert snapshot(*later) == snapshot(model, optimizer)


@settings(max_examples=15)
@given(st.permutations(range(6)), st.lists(st.integers(0, 2), min_size=6, max_size=6))
def test_state_is_matched_by_name_whatever_the_groups(tmp_path_factory, order, groups):
    model, optimizer = started()
    paraminit.save(model, folder := tmp_path_factory.mktemp("groups"), optimizer=optimizer)
    parameters = list((new := layers(1)).parameters())
    members = ([parameters[at] for at in order if groups[at] == group] for group in range(3))
    regrouped = optim.AdamW([{"params": each} for each in members], lr=5.0)
    paraminit.load(new, folder, optimizer=regrouped)
    assert snapshot(new, regrouped) == snapshot(model, optimizer)


def test_a_group_of_parameters_that_were_saved_with_different_settings_says_so(tmp_path):
    model = layers()
    groups = [{"params": model[0].parameters(), "weight_decay": 0.5}]
    optimizer = optim.AdamW([*groups, {"params": model[1:].parameters()}], lr=0.25)
    paraminit.save(model, tmp_path, optimizer=optimizer)
    joined = optim.AdamW(model.parameters(), lr=(lr := torch.tensor(1.0)), weight_decay=0.125)
    with pytest.warns(UserWarning, match="different values of weight_decay"):
        paraminit.load(model, tmp_path, optimizer=joined)
    assert joined.param_groups[0]["weight_decay"] == 0.125
    assert joined.param_groups[0]["lr"] is lr and lr == 0.25


def test_a_trainer_s_scheduler_and_scaler_come_with_the_optimizer(tmp_path):
    def schedule(optimizer):
        return optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step)

    model, optimizer = started()
    (scheduler := schedule(optimizer)).step()
    paraminit.save(model, tmp_path, optimizer=optimizer)
    scale = torch.amp.GradScaler("cpu", 64.0).state_dict() | {"_growth_tracker": 7}
    regrouped = optim.AdamW([{"params": layer.parameters()} for layer in model])
    own = schedule(regrouped), torch.amp.GradScaler("cpu")
    torch.save(scheduler.state_dict(), tmp_path / "scheduler.pt")
    torch.save(scale, tmp_path / "scaler.pt")
    request = Request(scheduler=own[0], scaler=own[1], trainer_folder=tmp_path)
    restore(model, tmp_path, regrouped, None, request)
    assert own[1].state_dict() == scale
    assert own[0].get_last_lr() == scheduler.get_last_lr() * 3 and own[0].last_epoch == 1
    other = request._replace(scheduler=optim.lr_scheduler.StepLR(regrouped, 2))
    with pytest.raises(paraminit.WeightsError, match="scheduler is of another kind"):
        restore(model, tmp_path, regrouped, None, other)


def step_llama(model, optimizer):
    tokens = jobs.batches()[0]
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()


def test_the_folder_is_a_hub_folder_with_the_state_by_name_beside_it(tmp_path, caplog):
    optimizer = optim.AdamW((model := jobs.plain()).parameters())
    step_llama(model, optimizer)
    paraminit.save(model, tmp_path, optimizer=optimizer, dtype=torch.bfloat16)
    opened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(opened.model.norm.weight, model.model.norm.weight.bfloat16())
    tensors = load_file(tmp_path / "optimizer_state" / "state.safetensors")
    for name, parameter in model.named_parameters():
        assert torch.equal(tensors[f"{name}.exp_avg"], optimizer.state[parameter]["exp_avg"])
        assert torch.equal(tensors[f"{name}.master"], parameter)

    other = optim.AdamW((new := jobs.plain(seed=1)).parameters())
    with caplog.at_level(logging.INFO, "paraminit"):
        report = paraminit.load(new, tmp_path, optimizer=other)
    assert snapshot(new, other) == snapshot(model, optimizer)
    assert caplog.messages == [report.notes[0]]
    assert "AdamW at step 1 for 20 parameters (step, exp_avg, exp_avg_sq, master" in caplog.text
    assert "from a plain model on 1 rank" in caplog.text


@pytest.mark.filterwarnings("error:.*were not loaded")
def test_a_trained_weight_that_an_adapter_s_file_lacks_is_saved_with_the_state(tmp_path):
    def make():
        model = jobs.plain(functools.partial(resumed.build, lora=True))
        model.get_decoder().norm.requires_grad_(True)
        return model, optim.AdamW(model.parameters())

    step_llama(*(before := make()))
    paraminit.save(before[0], tmp_path, optimizer=before[1])
    tensors = load_file(tmp_path / "optimizer_state" / "state.safetensors")
    masters = [key for key in tensors if key.endswith(".master")]
    assert masters == ["base_model.model.model.norm.weight.master"]
    model, optimizer = make()
    paraminit.load(model, tmp_path, optimizer=optimizer)
    assert snapshot(model, optimizer) == snapshot(*before)


def test_a_second_adapter_is_restored_too(tmp_path):
    def make():
        model = jobs.plain(functools.partial(resumed.build, lora=True))
        model.add_adapter("reference", model.peft_config["default"])
        model.set_adapter("default")
        return model, optim.AdamW(model.parameters())

    before = make()
    for name, parameter in before[0].named_parameters():
        parameter.data.add_(0.01 if "reference" in name else 0)
    step_llama(*before)
    paraminit.save(before[0], tmp_path, optimizer=before[1])
    model, optimizer = make()
    paraminit.load(model, tmp_path, optimizer=optimizer)
    torch.testing.assert_close(model.state_dict(), before[0].state_dict(), rtol=0, atol=0)


def test_group_keys_that_were_added_since_the_save_are_dropped(tmp_path):
    model, optimizer = started()
    paraminit.save(model, tmp_path, optimizer=optimizer)
    saved, before = optimizer.state_dict(), snapshot(model, optimizer)
    optimizer.param_groups[0]["count"] = 3
    paraminit.load(model, tmp_path, optimizer=optimizer)
    assert snapshot(model, optimizer) == before
    assert optimizer.state_dict()["param_groups"] == saved["param_groups"]


def files_in(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*.*"))


def test_a_later_save_leaves_nothing_of_the_old_state(tmp_path):
    model, optimizer = started()
    paraminit.save(model, tmp_path, optimizer=optimizer, max_shard_size=300)
    assert "optimizer_state/state.safetensors.index.json" in files_in(tmp_path)
    paraminit.save(model, tmp_path, optimizer=optimizer)
    state = ["optimizer_state/state.json", "optimizer_state/state.safetensors"]
    assert files_in(tmp_path) == ["model.safetensors", *state]
    paraminit.save(model, tmp_path, optimizer=optimizer, max_shard_size=300)
    paraminit.save(model, tmp_path)
    assert files_in(tmp_path) == ["model.safetensors"]
    assert_refused(model, optimizer, tmp_path, "holds no optimizer state")


def test_state_is_refused_once_other_code_has_replaced_the_weights(tmp_path):
    optimizer = optim.AdamW((model := jobs.plain()).parameters())
    paraminit.save(model, tmp_path, optimizer=optimizer)
    model.save_pretrained(tmp_path)
    assert_refused(model, optimizer, tmp_path, "model.safetensors is not from the save that wrote")


def test_a_failed_save_leaves_the_earlier_weights_with_their_state(tmp_path, monkeypatch):
    model, optimizer = started()
    paraminit.save(model, tmp_path, optimizer=optimizer)
    expected, rename = snapshot(model, optimizer), os.rename
    train(model, optimizer)

    def fail_once_at_the_manifest(source, target, **options):
        if os.fspath(target) == os.fspath(tmp_path / own_format.MANIFEST):
            monkeypatch.undo()
            raise OSError("No space left")
        rename(source, target, **options)

    monkeypatch.setattr(os, "rename", fail_once_at_the_manifest)
    with pytest.raises(OSError, match="No space left"):
        paraminit.save(model, tmp_path, optimizer=optimizer)
    paraminit.load(model, tmp_path, optimizer=optimizer)
    assert snapshot(model, optimizer) == expected


@pytest.mark.parametrize("steps", [0, 1])
def test_a_read_that_fails_late_changes_nothing(steps, tmp_path, monkeypatch):
    model, optimizer = started()
    paraminit.save(model, tmp_path, optimizer=optimizer)
    read = FileTensor.read

    def fail_at_the_biases(self, region, out):
        if self.label == "state.safetensors" and len(self.shape) == 1:
            raise OSError("Input/output error")
        read(self, region, out)

    monkeypatch.setattr(FileTensor, "read", fail_at_the_biases)
    assert_refused(*started(seed=1, steps=steps), tmp_path, "Input/output", OSError)


@pytest.mark.parametrize(
    ("change", "match"),
    [({"format": 2}, "has format 2, and this paraminit reads 1"), ({"parameters": 3}, "damaged")],
)
def test_a_newer_or_damaged_manifest_is_refused(change, match, tmp_path):
    model, optimizer = started()
    paraminit.save(model, tmp_path, optimizer=optimizer)
    path = tmp_path / own_format.MANIFEST
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert_refused(model, optimizer, tmp_path, match)


KEYS = st.text("a$", max_size=2) | st.integers()
VALUES = st.recursive(
    st.none() | st.booleans() | KEYS | st.floats(allow_nan=False) | st.just(-math.inf),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(KEYS, inner, max_size=3)
        | st.lists(st.integers(), max_size=3).map(Counter)
    ),
)


@settings(max_examples=50)
@given(VALUES)
def test_settings_come_back_from_json_with_their_types(value):
    decoded = own_format.decode(json.loads(own_format.dumps(own_format.encode(value))), {})
    assert repr(decoded) == repr(value)
