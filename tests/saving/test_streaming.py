import torch
from safetensors.torch import load_file
from torch import nn

from paraminit import InitContext, save
from paraminit.saving import casting, one_writer
from paraminit.tape.replay import caches
from paraminit.weights.checkpoint import MemoryTensor
from tests.oracle import lazily, plainly


def merged_layers():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(12)))
    for layer in model:
        layer.weight.data += torch.randn(64, 2) @ torch.randn(2, 64)
    return model


def test_one_layers_large_results_are_freed_before_the_next_ones(tmp_path, monkeypatch):
    counts, keep = [], caches.Reuse.keep

    def counting(self, key, value):
        keep(self, key, value)
        counts.append(len(self._large))

    monkeypatch.setattr(caches, "REUSE_BYTES", 16 << 10)  # so that each product counts as large
    monkeypatch.setattr(caches.Reuse, "keep", counting)
    save(InitContext(lazy=True)(merged_layers)(), tmp_path)
    assert max(counts) == 1
    saved = load_file(tmp_path / "model.safetensors")
    torch.testing.assert_close(saved, merged_layers().state_dict(), rtol=0, atol=0)


def test_a_cast_of_a_cast_is_read_in_parts(monkeypatch):
    monkeypatch.setattr(casting, "_BUFFER_BYTES", 64)
    monkeypatch.setattr(casting, "_spare_buffers", [])
    values = torch.randn(5, 7, 3, dtype=torch.float64)
    source = MemoryTensor(values, "values")
    for dtype in (torch.float32, torch.bfloat16):
        source = casting.cast("values", source, dtype)
    source.read(region := (slice(1, 5), slice(2, 7), slice(0, 3)), out := torch.empty(4, 5, 3))
    assert torch.equal(out, values[region].float().bfloat16().float())


def test_a_streamed_archive_goes_through_a_link_as_torch_save_does(tmp_path):
    (target := tmp_path / "target.pt").touch()
    (link := tmp_path / "link.pt").symlink_to(target)
    state = lazily(lambda: nn.Linear(3, 2)).state_dict()
    assert one_writer.write_archive(torch.save, state, link)
    assert link.is_symlink()
    assert torch.equal(torch.load(target)["weight"], plainly(lambda: nn.Linear(3, 2)).weight)
