import sys
from pathlib import Path

import pytest
import torch

from paraminit.rng import allocate

MIB = 1 << 20
SETTING = Path("/sys/kernel/mm/transparent_hugepage/enabled")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def as_bytes(storage):
    return torch.empty(0, dtype=torch.uint8).set_(storage)


def process_bytes(field, file="smaps_rollup"):
    lines = Path("/proc/self", file).read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(field))


def flags_of_mapping_at(address):
    inside = False
    for line in Path("/proc/self/smaps").read_text().splitlines():
        first, *rest = line.split()
        if not first.endswith(":"):
            start, stop = (int(end, 16) for end in first.split("-"))
            inside = start <= address < stop
        elif inside and first == "VmFlags:":
            return rest


@pytest.mark.parametrize("nbytes", [0, 100, 2 * MIB, 5 * MIB + 3])
def test_storage_is_ordinary_cpu_memory_of_the_size_asked_for(nbytes):
    with torch.device("meta"):
        storage = allocate(nbytes)
    assert (storage.nbytes(), storage.device.type) == (nbytes, "cpu")
    values = as_bytes(storage).fill_(7).resize_(nbytes + 9)
    assert (values[:nbytes] == 7).all()


@pytest.mark.skipif(not SETTING.exists(), reason="needs transparent huge pages")
def test_large_storage_is_advised_into_huge_pages():
    storage = allocate(40 * MIB)
    assert "hg" in flags_of_mapping_at(storage.data_ptr() + 20 * MIB)


@on_linux
def test_no_more_is_resident_than_was_asked_for():
    as_bytes(allocate(33 * MIB)).zero_()
    before = process_bytes("Anonymous")
    tensors = [as_bytes(allocate(33 * MIB)).zero_() for _ in range(4)]
    assert process_bytes("Anonymous") - before < 133 * MIB
    del tensors
    assert process_bytes("Anonymous") - before < MIB


@on_linux
def test_no_address_space_is_left_reserved():
    before = process_bytes("VmSize", "status")
    for _ in range(200):
        allocate(40 * MIB)
    assert process_bytes("VmSize", "status") - before < 2 * MIB


def test_an_impossible_size_raises_torchs_error():
    with pytest.raises(RuntimeError, match="allocate"):
        allocate(1 << 60)
