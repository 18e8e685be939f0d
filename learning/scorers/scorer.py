"""What every scorer takes and gives."""

from ..inputs import RoundInputs


class Scorer:
    convincing = 0.0
    """A round with less positive evidence than this in all is paid only in part."""

    def weigh(self, inputs: RoundInputs) -> list[float]:
        """Each update's evidence, which is published. It is negative for harm."""
        raise NotImplementedError
