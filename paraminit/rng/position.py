"""Where a generator stood."""

import dataclasses
import hashlib

import torch

from paraminit._compat import torch_device, torch_rng
from paraminit.rng.native import kernel


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class Position:
    """`offset` 32-bit words after a packed state, which nearby positions share."""

    anchor: bytes = dataclasses.field(repr=False)
    offset: int = 0
    is_private: bool = False  # of another generator than torch's default one

    @classmethod
    def of(cls, generator: torch.Generator) -> "Position":
        require_cpu(generator)
        anchor = torch_rng.pack(torch_rng.state_bytes(generator.get_state()))
        return cls(anchor, 0, generator is not torch.default_generator)

    @property
    def seed(self) -> int:
        return torch_rng.seed_of(self.anchor)

    def follows(self, earlier: "Position") -> bool:
        """Whether both are of the default generator, which got no other seed in between."""
        return not (self.is_private or earlier.is_private) and self.seed == earlier.seed

    def after(self, words: int) -> "Position":
        return Position(self.anchor, self.offset + words, self.is_private)

    def anchored(self) -> "Position":
        """The same place as an anchor of its own, from which equal slices are equally far."""
        return Position(torch_rng.pack(torch_rng.state_bytes(self._state())), 0, self.is_private)

    def generator(self, device: torch.device | str = "cpu") -> torch.Generator:
        """A new generator in exactly this state."""
        return torch.Generator(device).set_state(self._state())

    def digest(self) -> bytes:
        """Equal for equal generator states, however they were reached."""
        return hashlib.sha256(torch_rng.state_bytes(self._state())).digest()[:16]

    def _state(self) -> torch.Tensor:
        state = torch_rng.unpack(self.anchor)
        if self.offset:
            torch_rng.advance(state, self.offset, kernel().move_window)
        return state


class DevicePosition(Position):
    """The state of an accelerator's generator. It names no device, so ranks can exchange it."""

    __slots__ = ()

    @classmethod
    def of(cls, generator: torch.Generator) -> "DevicePosition":
        state = torch_rng.state_bytes(generator.get_state())
        defaults = torch_device.generators(generator.device.type)
        is_default = any(torch_rng.state_bytes(each.get_state()) == state for each in defaults)
        return cls(state, 0, not is_default)

    @property
    def seed(self) -> int:
        return torch_device.seed_of(self.anchor)

    def _state(self) -> torch.Tensor:
        return torch.frombuffer(bytearray(self.anchor), dtype=torch.uint8)


def require_cpu(generator: torch.Generator) -> None:
    if generator is not torch.default_generator and generator.device.type != "cpu":
        raise ValueError(f"Only a CPU generator can be followed, not one on {generator.device}.")
