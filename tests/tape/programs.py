"""Random initialisation programs, run plainly and on the tape.

`python -m tests.tape.programs FIRST_SEED COUNT` is the long run.
"""

import contextlib
import math
import random
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch
from torch import nn

from paraminit import tape
from tests.tape.custom import noisy, scaled_

DTYPES = [torch.float32, torch.float32, torch.float64, torch.bfloat16, torch.float16]
FORMATS = [torch.contiguous_format, torch.channels_last]
SIZES = [1, 2, 3, 4, 5, 7, 8, 16, 17, 33]


class Program:
    """Each step depends only on the seed and on metadata, so both runs take the same steps."""

    def __init__(self, seed):
        self.dice = random.Random(seed)
        self.tensors, self.reads, self.log = [], [], []
        self.generator = torch.Generator().manual_seed(seed + 1)
        torch.manual_seed(seed)

    def run(self):
        self.create()
        steps = [self.create, self.view, self.view, self.view, self.draw, self.draw, self.update]
        steps += [self.update, self.copy, self.copy, self.compute, self.compute, self.join]
        steps += [self.lay_out, self.assign_data]
        rare = [self.read, self.read, self.other, self.other, self.custom, self.threads]
        for _ in range(self.dice.randint(3, 25)):
            step = self.dice.choice(steps if self.dice.random() < 0.86 else rare)
            try:
                step()
            except (RuntimeError, IndexError) as error:
                self.log.append(f"raised {str(error)[:80]}")
                self.reads.append("raised")
        return self

    def do(self, options, keep=False):
        name = self.dice.choice(sorted(options))
        self.log.append(name)
        result = options[name]()
        if keep:
            self.tensors.append(result)
            self.log.append(f"-> {len(self.tensors) - 1} {result.shape} {result.stride()}")
        return result

    def pick(self):
        index = self.dice.randrange(len(self.tensors))
        self.log.append(f"\n[{index}]")
        return self.tensors[index]

    def partner(self, tensor):
        """A tensor that broadcasts to `tensor`, cut from an earlier one if one is large enough."""
        shape = [1 if self.dice.random() < 0.15 else size for size in tensor.shape]
        other, numel = self.pick(), math.prod(shape)
        if other.shape == tensor.shape:
            return other
        if other.numel() < numel:
            return torch.rand(shape, dtype=tensor.dtype)
        start = self.dice.randint(0, other.numel() - numel)
        return other.reshape(-1)[start : start + numel].view(shape)

    def some_generator(self):
        return self.dice.choice([None, None, self.generator])

    def create(self):
        shape = [self.dice.choice(SIZES) for _ in range(self.dice.choice([0, 1, 2, 2, 2, 3, 3]))]
        dtype, numel = self.dice.choice(DTYPES), math.prod(shape)
        options = {
            "zeros": lambda: torch.zeros(shape, dtype=dtype),
            "full": lambda: torch.full(shape, 0.3, dtype=dtype),
            "randn": lambda: torch.randn(shape, dtype=dtype, generator=self.some_generator()),
            "rand": lambda: torch.rand(shape, dtype=dtype),
            "normal": lambda: torch.normal(1.0, 0.1, shape, dtype=dtype),
            "randint": lambda: torch.randint(-5, 9, shape).to(dtype),
            "arange": lambda: torch.arange(numel).to(dtype).view(shape),
            "empty": lambda: torch.empty(shape, dtype=dtype).uniform_(-1, 1),
            "literal": lambda: torch.tensor([i / 7 for i in range(numel)], dtype=dtype).view(shape),
        }
        self.do(options, keep=True)

    def view(self):
        t, dice = self.pick(), self.dice
        dim = dice.randrange(t.dim() or 1)
        divisor = dice.choice([n for n in range(1, 34) if t.numel() % n == 0])
        options = {
            "slice": lambda: t[self.region(t)],
            "steps": lambda: t[self.region(t, steps=True)],
            "select": lambda: t.select(dim, dice.randrange(t.size(dim))),
            "permute": lambda: t.permute(dice.sample(range(t.dim()), t.dim())),
            "flatten": lambda: t.reshape(-1),
            "reshape": lambda: t.reshape(divisor, -1),
            "chunk": lambda: dice.choice(t.chunk(3, dim)),
            "diagonal": lambda: t.diagonal(),
            "expand": lambda: t.unsqueeze(0).expand(2, *t.shape),
            "unfold": lambda: t.unfold(dim, 2, dice.choice([1, 2, 3])),
            "data": lambda: t.data,
            "transpose_": lambda: t.detach().view_as(t).transpose_(0, -1),
        }
        self.do(options, keep=True)

    def region(self, tensor, steps=False):
        region = []
        for size in tensor.shape:
            start = self.dice.randrange(size) if self.dice.random() < 0.6 else 0
            stop = self.dice.randint(start + 1, size) if self.dice.random() < 0.6 else size
            region.append(slice(start, stop, self.dice.choice([1, 2, 3]) if steps else 1))
        return tuple(region)

    def draw(self):
        t, generator = self.pick(), self.some_generator()
        self.do({
            "normal_": lambda: t.normal_(0.1, 0.02, generator=generator),
            "uniform_": lambda: t.uniform_(-0.3, 0.7, generator=generator),
            "bernoulli_": lambda: t.bernoulli_(0.3, generator=generator),
            "exponential_": lambda: t.exponential_(2.0, generator=generator),
            "random_": lambda: t.random_(0, 50, generator=generator),
            "log_normal_": lambda: t.log_normal_(0, 0.1, generator=generator),
            "wide trunc": lambda: nn.init.trunc_normal_(t, std=0.02, generator=generator),
            "tight trunc": lambda: nn.init.trunc_normal_(t, generator=generator),
        })  # fmt: skip

    def update(self):
        t = self.pick()
        self.do({
            "zero_": t.zero_,
            "fill_": lambda: t.fill_(1.5),
            "mul_": lambda: t.mul_(0.7),
            "div_": lambda: t.div_(3),
            "add_": lambda: t.add_(self.partner(t)),
            "alpha": lambda: t.add_(self.partner(t), alpha=0.3),
            "mul_ tensor": lambda: t.mul_(self.partner(t)),
            "clamp_": lambda: t.clamp_(-0.5, 0.6),
            "erfinv_": lambda: t.clamp_(-0.9, 0.9).erfinv_(),
            "sigmoid_": t.sigmoid_,
            "masked_fill_": lambda: t.masked_fill_(self.partner(t) > 0.2, 2.0),
            "mask": lambda: t.__setitem__(t < 0.1, 0.25),
            "out": lambda: torch.tanh(t, out=t),
        })  # fmt: skip

    def copy(self):
        t = self.pick()
        part = t[self.region(t, steps=self.dice.random() < 0.3)]
        self.do({
            "copy_": lambda: t.copy_(self.partner(t)),
            "assign": lambda: part.copy_(self.partner(part)),
            "redraw": lambda: part.uniform_(),
            "scale": lambda: part.mul_(2.5),
        })  # fmt: skip

    def compute(self):
        t = self.pick()
        options = {
            "clone": t.clone,
            "contiguous": t.contiguous,
            "to": lambda: t.to(self.dice.choice(DTYPES)),
            "scale": lambda: 0.02 * t + 1,
            "rsub": lambda: 1 - t,
            "sub": lambda: t - self.partner(t),
            "div": lambda: t / (self.partner(t).abs() + 1),
            "sqrt": lambda: t.abs().sqrt(),
            "where": lambda: torch.where(t > 0.1, t, -self.partner(t)),
            "pow": lambda: t.abs() ** 1.7,
            "softplus": lambda: nn.functional.softplus(t),
            "centre": lambda: t - t.mean(),
            "matmul": lambda: t @ t.mT,
            "flip": lambda: t.flip(0),
            "randn_like": lambda: torch.randn_like(t),
            "sort": lambda: t.sort().values,
        }
        self.do(options, keep=True)

    def join(self):
        t = self.pick()
        dim = self.dice.randrange(t.dim() or 1)
        options = {
            "cat": lambda: torch.cat([t, torch.rand_like(t), t], dim),
            "stack": lambda: torch.stack([t, self.partner(t).expand_as(t)], dim),
            "pad": lambda: nn.functional.pad(t, (1, 2), value=0.5),
            "repeat": lambda: t.repeat([2] * max(t.dim(), 2)),
        }
        if t.numel() < 20_000:
            self.do(options, keep=True)

    def lay_out(self):
        """Operators whose outputs' strides follow their inputs', and decide where draws land."""
        t, dice, functional = self.pick(), self.dice, nn.functional
        if t.numel() > 5000:
            return
        image = t.expand(*(dice.choice([1, 2, 11]) for _ in range(4 - t.dim())), *t.shape)
        image = image.contiguous(memory_format=dice.choice(FORMATS))
        kernel = torch.rand(3, image.shape[1], 1, 1, dtype=t.dtype)
        matrix = t.float().nan_to_num(0, 1, -1)
        options = {
            "format": lambda: image,
            "empty_like": lambda: torch.empty_like(t, memory_format=dice.choice(FORMATS)).zero_(),
            "conv": lambda: torch.conv2d(image, kernel.to(memory_format=dice.choice(FORMATS))),
            "replicate": lambda: functional.pad(image, (1, 0, 0, 2), "replicate"),
            "upsample": lambda: functional.interpolate(image, scale_factor=2),
            "roll": lambda: image.roll(1, dice.randrange(4)),
            "softmax": lambda: image.softmax(1),
            "sum": lambda: image.sum(dice.randrange(4), keepdim=True),
            "svd": lambda: torch.linalg.svd(matrix, full_matrices=False)[dice.randrange(3)],
            "svdvals": lambda: torch.linalg.svdvals(matrix),
            "qr": lambda: torch.linalg.qr(matrix)[dice.randrange(2)],
        }
        out = self.do(options, keep=True)
        if dice.random() < 0.5:
            self.tensors.append(torch.randn_like(out))

    def assign_data(self):
        t, other = self.pick(), self.pick()
        options = {
            "placeholder": lambda: t,
            "parameter": lambda: nn.Parameter(torch.zeros(3), requires_grad=False),
            "real": lambda: torch.tensor([1.0]),
        }
        self.do(options, keep=True).data = other if self.dice.random() < 0.5 else other * 0.5

    def custom(self):
        t = self.pick()
        self.do({"noisy": lambda: noisy(t), "scaled_": lambda: scaled_(t) or t}, keep=True)

    def threads(self):
        """On a pool that the block did not start: any one step, or each row at once."""
        t, seed = self.pick(), self.dice.randrange(1000)

        def change(row):
            t[row].uniform_(generator=torch.Generator().manual_seed(seed + row))
            t[row].add_(t[row].flatten()[0].item())

        with ThreadPoolExecutor(3) as pool:
            if t.dim() and t.is_contiguous() and seed % 2:
                self.log.append("rows on threads")
                list(pool.map(change, range(min(len(t), 8))))
            else:
                self.log.append("on a thread:")
                steps = [self.draw, self.update, self.copy, self.compute, self.assign_data]
                pool.submit(self.dice.choice(steps)).result()

    def read(self):
        t = self.pick()
        self.reads.append(repr(self.do({
            "item": lambda: t.flatten()[-1].item(),
            "sum": lambda: float(t.sum()),
            "tolist": lambda: t[self.region(t)].tolist(),
            "any": lambda: bool((t > 0.9).any()),
            "nonzero": lambda: len((t > 0.5).nonzero()),
            "print": lambda: repr(t),
        })))  # fmt: skip

    def other(self):
        t = self.pick()

        def forked():
            with torch.random.fork_rng(devices=[]):
                t.uniform_()

        self.do({
            "reseed": lambda: torch.manual_seed(self.dice.randrange(3)),
            "fork": forked,
            "randperm": lambda: self.reads.append(torch.randperm(5).tolist()),
            "numpy": lambda: t.dtype != torch.bfloat16 and t.numpy().__imul__(2),
        })  # fmt: skip


def same_bits(first, second):
    """Equal down to the sign of zero. NaNs need only be in the same places."""
    first, second = (tensor.double().nan_to_num(nan=12345.0) for tensor in (first, second))
    return torch.equal(first, second) and torch.equal(first.signbit(), second.signbit())


@contextlib.contextmanager
def squeezed_limits():
    """Make small tensors take the paths that large ones do."""
    limits = {
        "tape.replay.run.STAGED_CHUNK": 23,
        "tape.replay.run.DIRECT_CHUNK": 50,
        "tape.replay.run.MIN_SHARED_CHUNK": 20,
        "tape.replay.jobs.MIN_SHARED_CHUNK": 20,
        "tape.rules.reads.STAGED_CHUNK": 200,
        "tape.replay.execution.SMALL_SPAN": 0,
        "tape.replay.planning.MAX_OPEN_PIECES": 2,
        "base.views.MAX_CUTS": 12,
        "tape.tensor.cell.MAX_DEPTH": 12,
    }
    with contextlib.ExitStack() as stack, tape.replaying(threads=2):
        for name, value in limits.items():
            stack.enter_context(mock.patch(f"paraminit.{name}", value))
        yield


def check(seed, squeezed=False):
    if squeezed:
        with squeezed_limits():
            return check(seed)
    plain = Program(seed).run()
    state = torch.get_rng_state()
    with tape.record():
        lazy = Program(seed).run()
        for tensor in lazy.tensors:
            tape.keep_lazy(tensor)
    story = f"seed {seed}: {' '.join(plain.log)}\nlazily: {' '.join(lazy.log)}"
    assert lazy.reads == plain.reads, story
    assert torch.equal(torch.get_rng_state(), state), story
    assert torch.equal(lazy.generator.get_state(), plain.generator.get_state()), story
    for index, (expected, tensor) in enumerate(zip(plain.tensors, lazy.tensors, strict=True)):
        assert tensor.stride() == expected.stride(), f"strides of [{index}] of {story}"
        if tape.is_pending(tensor):
            region = plain.region(expected, steps=plain.dice.random() < 0.2)
            out = torch.empty(expected[region].shape, dtype=plain.dice.choice(DTYPES))
            tape.source_of(tensor).read(region, out)
            assert same_bits(out, expected[region].to(out.dtype)), f"{index}{region} of {story}"
    for index, (expected, tensor) in enumerate(zip(plain.tensors, lazy.tensors, strict=True)):
        assert same_bits(tape.settle(tensor, "the test"), expected), f"[{index}] of {story}"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    first, count = map(int, sys.argv[1:])
    failed = 0
    for seed in range(first, first + count):
        try:
            check(seed, squeezed=seed % 4 == 3)
        except Exception as error:
            failed += 1
            print(f"seed {seed}: {error!r}".replace("\\n", "\n"))
    print(f"{count - failed} passed, {failed} failed")
    sys.exit(bool(failed))
