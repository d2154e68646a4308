"""Each question about a caller says yes when the real caller asks, through paraminit's own code.

A frame at a fixed depth stops matching without any error when a wrapper or a helper is added on
the way. These tests fail then.
"""

import contextlib
import copy
import pickle
import sys
import types

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import paraminit
from paraminit import tape
from paraminit._compat import frames
from paraminit.base.patches import SharedPatches
from paraminit.integrations.trainers import writers
from paraminit.integrations.trainers.zero3 import empty_calls
from tests.compat.test_frames import RANK, linear, mesh, results_of  # noqa: F401 (a fixture)
from tests.oracle import lazily, plainly
from tests.ranks import run_ranks
from tests.zero import quick_deepspeed, start_engine, zero_config

# ruff: noqa: F811 (tests take the fixture by its name)


@contextlib.contextmanager
def answers_of(name):
    results = []
    sys.setprofile(results_of(name, results))
    try:
        yield results
    finally:
        sys.setprofile(None)


def test_from_local_marks_a_part_and_not_a_replica(mesh):
    for placement, is_part in [(Shard(0), True), (Replicate(), False)]:
        weight = lazily(linear).weight.detach()
        DTensor.from_local(weight, mesh, [placement])
        assert tape.History(weight).is_part == is_part


def test_distribute_tensor_notes_the_group_only_if_the_first_rank_sends(mesh):
    for source, groups in [(0, (mesh.get_group(),)), (1, ())]:
        weight = lazily(linear).weight.detach()
        part = distribute_tensor(weight, mesh, [Shard(0)], src_data_rank=source).to_local()
        assert tape.History(part).sent_over == groups


def test_an_optimizers_state_dict_is_not_taken_for_sharding():
    lazy, plain = lazily(linear), plainly(linear)
    states = [get_state_dict(m, torch.optim.AdamW(m.parameters()))[1] for m in (lazy, plain)]
    assert not tape.was_sharded(lazy.weight)
    paraminit.materialize(lazy)
    assert torch.equal(lazy.weight, plain.weight)
    torch.testing.assert_close(states[0]["state"], states[1]["state"], rtol=0, atol=0)


def test_fsdp2_makes_only_the_chunks_that_it_reads_of_a_4_bit_weight(mesh):
    bnb = pytest.importorskip("bitsandbytes")
    model = lazily(lambda: bnb.nn.Linear4bit(64, 64, False, quant_storage=torch.float32))
    with answers_of("chunks_that_fsdp_reads") as answers:
        fully_shard(model, mesh=mesh)
    made = [[i for i, chunk in enumerate(chunks) if chunk is not None] for chunks in answers]
    assert made == [[0, RANK], [0, RANK]]


def test_a_shallow_copy_is_told_from_a_pickle():
    model = lazily(linear)
    paraminit.materialize(model)
    with answers_of("is_shallow_copy") as answers:
        copy.copy(model)
        pickle.dumps(model)
    assert answers == [True, False]


def test_our_code_is_seen_through_torch_and_the_standard_library():
    def called_from(module):
        ask = "nn.Identity().apply(lambda _: seen.append(frames.current().f_back))"
        seen = []
        exec(ask, {"__name__": module, "nn": nn, "frames": frames, "seen": seen})
        assert seen[0].f_globals["__name__"].startswith("torch.")
        return frames.is_in_our_code(seen[0])

    assert called_from("paraminit.example") and not called_from("script")


def test_a_warning_names_the_caller_even_if_exec_runs_it_with_no_module():
    model = lazily(lambda: nn.ParameterList([torch.empty(4)]))
    with pytest.warns(UserWarning, match="Nothing wrote") as caught:
        exec(compile("f(model)", "cell", "exec"), {"f": paraminit.materialize, "model": model})
    assert caught[0].filename == "cell"


def test_marking_tensors_for_ddp_does_not_count_as_wrapping():
    mark = nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model
    with answers_of("is_marking_for_ddp") as answers:
        mark(lazily(linear), ["weight"])
    assert answers == [True]


@pytest.mark.parametrize(
    "name", ["xavier_uniform_", "xavier_normal_", "orthogonal_", "eye_", "sparse_", "dirac_"]
)
def test_the_initializers_that_need_a_matrix_are_seen(name):
    answers = set()

    class Asking(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            answers.add(frames.is_initializing_a_matrix())
            return func(*args, **kwargs or {})

    tensor = torch.empty((2, 2, 2) if name == "dirac_" else (2, 2))
    with Asking():
        nn.init.normal_(tensor)
        assert answers == {False}
        getattr(nn.init, name)(tensor, *[0.5] * (name == "sparse_"))
    assert answers == {False, True}


def test_hashing_by_datasets_is_told_from_other_pickling():
    hasher = pytest.importorskip("datasets.fingerprint").Hasher

    class Asking:
        def __reduce__(self):
            return bool, (answers.append(frames.is_hashing_for_datasets()),)

    answers = []
    hasher.hash(Asking())
    pickle.dumps(Asking())
    assert answers == [True, False]


def test_a_library_that_only_compares_addresses_leaves_a_tensor_lazy(monkeypatch):
    library = pytest.importorskip("safetensors.torch")
    monkeypatch.setattr(writers, "_is_streaming", lambda: True)
    weight = lazily(linear).weight
    with SharedPatches(writers._make_patches):
        assert library.storage_ptr(weight) and library.storage_size(weight) == weight.nbytes
    assert paraminit.is_lazy(weight)


def test_trainers_own_checkpoint_is_told_from_other_writers_of_its_state(tmp_path):
    transformers = pytest.importorskip("transformers")
    arguments = transformers.TrainingArguments(tmp_path, report_to=[], use_cpu=True)
    with paraminit.enable(), answers_of("is_called_by_trainer_save") as answers:
        trainer = transformers.Trainer(nn.Linear(2, 2), arguments)
        trainer.create_optimizer_and_scheduler(1)
        trainer._save_checkpoint(trainer.model, None)
    assert answers == [True]


def the_module_that_asks_a_placeholder_is_seen():
    weight = lazily(linear).weight
    empty_calls.watch(lazily(linear).weight, None, "another")  # installs its wrappers for good
    for question in ("weight.shape", "weight.numel()", "torch.numel(weight)", "weight.tolist"):
        with answers_of("calling_module") as answers:
            eval(question, {"__name__": "script", "torch": torch, "weight": weight})
        assert answers[0] == "script", question


def test_the_module_that_asks_a_placeholder_is_seen():
    run_ranks(1, the_module_that_asks_a_placeholder_is_seen)


def test_the_module_that_asks_for_an_address_is_seen():
    weight = lazily(linear).weight
    with answers_of("calling_module") as answers:
        weight.data_ptr()
    assert answers[0] == __name__


def test_set_model_state_dict_is_seen_listing_parameters():
    model = linear()
    paraminit.apply_layerwise_upcasting(model.requires_grad_(False), torch.float16, torch.float32)
    model, state = nn.Sequential(model), nn.Sequential(linear()).state_dict()
    with answers_of("state_dict_load") as answers:
        get_model_state_dict(model)
        assert answers and not any(answers)
        set_model_state_dict(model, state)
    (load,) = filter(None, answers)
    assert not load.is_full and not load.is_received
    assert load.has_key("weight") and not load.has_key("weight_codes")


def deepspeed_is_seen_starting_and_exporting():
    class Asking(nn.Linear):
        def named_parameters(self, *args, **kwargs):
            seen.starting.add(frames.is_deepspeed_starting())
            seen.exporting.add(frames.is_zero3_export())
            return super().named_parameters(*args, **kwargs)

    quick_deepspeed()
    seen = types.SimpleNamespace(starting=set(), exporting=set())
    engine = start_engine(Asking(4, 4), zero_config(3))
    assert (seen.starting, seen.exporting) == ({False, True}, {False})
    engine._zero3_consolidated_16bit_state_dict()
    assert seen.exporting == {False, True}


def test_deepspeed_is_seen_starting_and_exporting():
    pytest.importorskip("deepspeed")
    run_ranks(1, deepspeed_is_seen_starting_and_exporting)
