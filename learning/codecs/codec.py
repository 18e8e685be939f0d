"""What every codec takes and gives."""

from torch import Size, Tensor


class Codec:
    """Codes one tensor of an update at a time, after the noise. It keeps nothing between calls."""

    feedback = False
    """Whether a peer adds what one update lost to its next (Stich et al., 2018)."""

    def limit(self, shape: Size) -> int:
        """The most bytes for a tensor. One for which that saves nothing is sent whole."""
        raise NotImplementedError

    def encode(self, change: Tensor) -> bytes | memoryview:
        """At least one byte, for finite float32 values."""
        raise NotImplementedError

    def decode(self, data: bytearray, shape: Size) -> Tensor:
        """Float32 values, with the same bits on every machine. It raises for bytes that stand for none."""
        raise NotImplementedError
