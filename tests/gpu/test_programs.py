"""Random initialisation programs, for tensors that are made on a GPU or only bound for one."""

import pytest
import torch

from paraminit import tape
from tests.gpu import SIMULATED, own_gpu
from tests.tape.programs import Program, same_bits


class OnOneThread(Program):
    """Without the steps that need the host's memory, or a thread's default device."""

    LEFT_OUT = frozenset({"numpy", "print", "real", "literal"})

    def do(self, options, keep=False):
        return super().do({k: v for k, v in options.items() if k not in self.LEFT_OUT}, keep)

    def threads(self):
        pass

    custom = threads


class MadeThere(OnOneThread):
    # A GPU's SVD fails for good on a NaN, and the sums of its convolutions have no fixed order.
    LEFT_OUT = OnOneThread.LEFT_OUT | (set() if SIMULATED else {"svd", "svdvals", "conv"})

    def run(self):
        self.generator = torch.Generator("cuda").manual_seed(1)
        with own_gpu():
            return super().run()


class Bound(OnOneThread):
    def create(self):
        super().create()
        if tape.is_pending(self.tensors[-1]):
            self.tensors[-1] = tape.bound_copy(self.tensors[-1], own_gpu())


def outcome(program):
    generators = torch.default_generator, torch.cuda.default_generators[0], program.generator
    return program.reads, [generator.get_state().tolist() for generator in generators]


@pytest.mark.cuda(backend="nccl")
@pytest.mark.parametrize("kind", [MadeThere, Bound])
@pytest.mark.parametrize(
    "seeds",
    # The last two stack a host tensor with a GPU's.
    [[*range(40), 498, 620], pytest.param(range(40, 2000), marks=pytest.mark.slow)],
    ids=["few", "many"],
)
def test_a_program_gives_what_it_gives_plainly(kind, seeds):
    wrong = []
    for seed in seeds:
        plain = kind(seed).run()
        expected = outcome(plain)
        with tape.record():
            lazy = kind(seed).run()
            for tensor in lazy.tensors:
                tape.keep_lazy(tensor)
        if kind is Bound and any(t.is_cuda and not tape.is_pending(t) for t in lazy.tensors):
            continue  # it took memory early, and has been the GPU's since
        is_same = outcome(lazy) == expected and all(
            same_bits(tape.settle(ours, "the test").cpu(), theirs.cpu())
            for ours, theirs in zip(lazy.tensors, plain.tensors, strict=True)
        )
        wrong += [] if is_same else [f"seed {seed}: {' '.join(lazy.log)}"]
    assert not wrong, "\n".join([f"{len(wrong)} differ", *sorted(wrong, key=len)[:8]])
