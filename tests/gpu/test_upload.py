"""The pipeline from host to device: its values, its copies and its memory."""

import functools
import json
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import paraminit
from benchmarks.harness import MIB, resident, return_freed_memory
from paraminit import is_lazy, materialize, shard, tape
from paraminit.base.source import Source
from paraminit.tape.replay import run, upload
from tests.gpu import needs_simulator, own_gpu, run_on_gpus, simulator
from tests.oracle import assert_same, lazily, llama, module, plainly

LLAMA_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": False,
    "pad_token_id": None,
}


def shrink_buffers():
    """So that small models take many trips through each buffer."""
    upload.BUFFER_BYTES = run.BUFFER_BYTES = 1024
    run.STAGED_CHUNK = 48


@module
def varied(self):
    self.layers = nn.Sequential(nn.Linear(67, 45), nn.Embedding(90, 33, padding_idx=4))
    self.computed = nn.Parameter((torch.randn(50, 31) * 3 + torch.rand(31)).bfloat16())
    self.transposed = nn.Parameter(torch.randn(70, 40).t().contiguous())
    self.whole = nn.Parameter(nn.init.orthogonal_(torch.empty(30, 20)))
    self.wide = nn.Parameter(torch.randn(300, dtype=torch.complex128))
    self.patched = nn.Parameter(torch.rand(60, 40))
    for column in range(0, 40, 2):
        self.patched.data[column:, column] = column
    self.register_buffer("flags", torch.rand(777) > 0.5)
    self.register_buffer("count", torch.tensor(3))
    self.register_buffer("empty", torch.zeros(0, 3))


def _every_kind_of_value(folder, threads):
    shrink_buffers()
    plain, model = plainly(varied), lazily(varied)
    materialize(model, device=own_gpu(), threads=threads)
    assert {tensor.device for tensor in model.state_dict().values()} == {own_gpu()}
    assert_same(model, plain)

    other = varied()
    state = other.state_dict()
    torch.save(state, folder / "plain.pt")
    flipped = {key: v.t().contiguous().t() if v.dim() == 2 else v for key, v in state.items()}
    torch.save(flipped, folder / "columns.pt")
    on_device = {key: value.to(own_gpu()) for key, value in state.items()}
    for weights in (folder / "plain.pt", folder / "columns.pt", state, on_device):
        for target in (lazily(varied), varied().to(own_gpu())):
            materialize(target, device=own_gpu(), weights=weights, threads=threads)
            assert_same(target, other)


@pytest.mark.parametrize("threads", [1, 3])
def test_draws_files_and_computed_values_arrive_exactly(tmp_path, threads):
    run_on_gpus(1, _every_kind_of_value, tmp_path, threads)


def _on_a_side_stream():
    shrink_buffers()
    plain, model, side = plainly(llama), lazily(llama), torch.Stream(own_gpu())
    # Freed memory goes back to its stream at once. A copy on another would lose to these writes.
    with side:
        for _ in range(50):
            torch.empty(1 << 22, device=own_gpu()).fill_(7)
        materialize(model, device=own_gpu(), threads=3)
        assert_same(model, plain)


def test_copies_follow_the_work_queued_on_the_callers_stream():
    run_on_gpus(1, _on_a_side_stream)


class Failing(Source):
    shape, dtype = torch.Size([45, 67]), torch.float32

    def read(self, region, out):
        raise OSError(f"no values on {threading.current_thread().name}")


def _a_failure_on_a_thread():
    shrink_buffers()
    model = lazily(varied)
    model.layers[0].weight.data.copy_(tape.from_source(Failing()))
    cause = r"^Could not compute layers\.0\.weight \(Failing\): no values on paraminit"
    with pytest.raises(RuntimeError, match=cause):
        materialize(model, device=own_gpu(), threads=8)
    assert all(is_lazy(parameter) for parameter in model.parameters())
    weights = {"layers.0.weight": plainly(varied).layers[0].weight}
    with pytest.warns(UserWarning, match="not loaded"):
        materialize(model, device=own_gpu(), weights=weights, threads=8, strict=False)
    assert_same(model, plainly(varied))


def test_a_failure_on_a_thread_names_its_tensor_and_changes_nothing():
    run_on_gpus(1, _a_failure_on_a_thread)


def counted(work):
    """Run `work` on a stream of its own, and check what holds for every upload."""
    before = simulator.counts()
    with torch.Stream(own_gpu()):
        work()
    counts = simulator.counts() - before
    assert counts.blocking_uploads == counts.default_stream_copies == 0, counts
    assert counts.pinned_allocations <= 16 and counts.pinned_bytes <= 128 * MIB, counts
    return counts


def _small_tensors():
    def build():
        return nn.Sequential(*(nn.Linear(16, 16) for _ in range(500)))

    model = lazily(build)
    assert counted(lambda: materialize(model, device=own_gpu())).uploads <= 17
    size = sum(parameter.nbytes for parameter in model.parameters())
    assert torch.accelerator.max_memory_allocated() <= 1.07 * size
    assert_same(model, plainly(build))


@needs_simulator
def test_small_tensors_share_copies_at_little_cost_in_device_memory():
    run_on_gpus(1, _small_tensors)


def tensor_parallel(model, mesh):
    columns = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    plan = {name: ColwiseParallel() for name in (*columns, "mlp.gate_proj", "mlp.up_proj")}
    plan |= {name: RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")}
    plan = {f"model.layers.*.{name}": style for name, style in plan.items()}
    plan |= {"model.embed_tokens": RowwiseParallel(), "lm_head": ColwiseParallel()}
    return parallelize_module(model, mesh, plan)


def write_hollow_file(model, path):
    """A safetensors file of zeros, which takes no room on the disk."""
    header, size = {}, 0
    for key, tensor in model.named_parameters():
        offsets = [size, size := size + 2 * tensor.numel()]
        header[key] = {"dtype": "BF16", "shape": tensor.shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    with open(path, "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + size)
    return path


def _one_rank_of_eight(layout, folder, sizes):
    dist.init_process_group("fake", rank=3, world_size=8)
    mesh = init_device_mesh("cuda", (8,))
    model = lazily(lambda: llama(**LLAMA_8B, **sizes), dtype=torch.bfloat16)
    weights = write_hollow_file(model, folder / "model.safetensors") if folder else None
    model = shard(model, mesh=mesh) if layout == "fsdp2" else tensor_parallel(model, mesh)
    return_freed_memory()  # or malloc keeps what the simulator frees
    Path("/proc/self/clear_refs").write_text("5")  # restarts the high-water mark
    before = resident("VmRSS")
    counts = counted(lambda: materialize(model, device=own_gpu(), weights=weights, threads=3))
    size = torch.accelerator.memory_allocated()
    assert size <= counts.uploaded_bytes <= size + MIB
    assert counts.uploaded_bytes / counts.uploads >= 4 * MIB, counts
    assert torch.accelerator.max_memory_allocated() <= size + 8 * MIB
    # The simulator keeps device memory on the host, and a copy of each buffer that is in flight.
    host = resident("VmHWM") - before - size / MIB
    assert host <= 256
    return counts, host


@needs_simulator
@pytest.mark.parametrize("from_file", [False, True], ids=["constructor", "file"])
@pytest.mark.parametrize("layout", ["fsdp2", "tensor-parallel"])
@pytest.mark.parametrize(
    ("layers", "vocabulary"), [(6, 16_384), pytest.param(32, 128_256, marks=pytest.mark.slow)]
)
@pytest.mark.quick_cases("fsdp2-file|parallel-constructor")
def test_llama_8b_travels_in_large_pinned_copies(tmp_path, layout, from_file, layers, vocabulary):
    sizes = {"num_hidden_layers": layers, "vocab_size": vocabulary}
    [(counts, host)] = run_on_gpus(1, _one_rank_of_eight, layout, from_file and tmp_path, sizes)
    print(f"{counts}; host memory grew by {host:.0f} MiB")


def _flat_partitions(engine):
    def build():
        return llama(hidden_size=256, intermediate_size=688, num_hidden_layers=12)

    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}
    model, plain = lazily(build), plainly(build)
    before = simulator.counts()
    if engine == "fsdp1":
        model = paraminit.shard_fsdp1(model, threads=2)
    else:
        materialize(model, deepspeed=config, threads=2)
    counts = simulator.counts() - before
    assert paraminit.fingerprint(model) == paraminit.fingerprint(plain)
    return counts


@needs_simulator
@pytest.mark.parametrize("engine", ["fsdp1", "deepspeed"])
def test_flat_partitions_take_the_same_path(engine):
    if engine == "deepspeed":
        pytest.importorskip("deepspeed")
    for counts in run_on_gpus(2, _flat_partitions, engine, backend="nccl"):
        assert counts.blocking_uploads <= 2  # the numbers on which the ranks agree
        assert counts.pinned_allocations <= 3 and counts.uploads < 50


def _fp8_storage(folder):
    def stored(model):
        model.requires_grad_(False)
        paraminit.apply_layerwise_upcasting(model, torch.float8_e4m3fn, torch.bfloat16)
        return model

    shrink_buffers()
    other = llama(tie_word_embeddings=False)
    save_file(other.state_dict(), folder / "model.safetensors")
    build = functools.partial(llama, tie_word_embeddings=False)
    for weights, plain in ((None, plainly(build)), (folder, other)):
        model = stored(lazily(build))
        materialize(model, device=own_gpu(), weights=weights, threads=3)
        assert_same(model, stored(plain))


def test_codes_and_scales_are_encoded_on_the_way(tmp_path):
    run_on_gpus(1, _fp8_storage, tmp_path)
