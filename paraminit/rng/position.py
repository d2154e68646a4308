"""`Position`: a saved generator state, from which a random fill can be repeated."""

import dataclasses
import hashlib

import torch

from paraminit._compat import torch_device, torch_rng
from paraminit.rng.native import kernel


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class Position:
    """The generator state `offset` 32-bit words after the packed state `anchor`.

    Nearby positions share an anchor, which saves memory.
    """

    anchor: bytes = dataclasses.field(repr=False)
    offset: int = 0
    is_private: bool = False  # whether it is of a generator other than torch's default

    @classmethod
    def of(cls, generator: torch.Generator) -> "Position":
        require_cpu(generator)
        anchor = torch_rng.pack(torch_rng.state_bytes(generator.get_state()))
        return cls(anchor, 0, generator is not torch.default_generator)

    @property
    def seed(self) -> int:
        return torch_rng.seed_of(self.anchor)

    def follows(self, earlier: "Position") -> bool:
        """Return whether both positions are of the default generator, with the same seed."""
        return not (self.is_private or earlier.is_private) and self.seed == earlier.seed

    def after(self, words: int) -> "Position":
        return Position(self.anchor, self.offset + words, self.is_private)

    def anchored(self) -> "Position":
        """Return the same state with offset 0.

        Equal slices of different draws then jump equal distances, whose polynomials are cached.
        """
        return Position(torch_rng.pack(torch_rng.state_bytes(self._state())), 0, self.is_private)

    def generator(self, device: torch.device | str = "cpu") -> torch.Generator:
        """Return a new generator in exactly this state."""
        return torch.Generator(device).set_state(self._state())

    def digest(self) -> bytes:
        """Return a hash that is equal for equal generator states, however they were reached."""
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
        is_default = any(torch_rng.state_bytes(other.get_state()) == state for other in defaults)
        return cls(state, 0, not is_default)

    @property
    def seed(self) -> int:
        return torch_device.seed_of(self.anchor)

    def _state(self) -> torch.Tensor:
        return torch.frombuffer(bytearray(self.anchor), dtype=torch.uint8)


def require_cpu(generator: torch.Generator) -> None:
    if generator is not torch.default_generator and generator.device.type != "cpu":
        raise ValueError(f"Only a CPU generator can be followed, not one on {generator.device}.")
