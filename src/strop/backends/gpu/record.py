"""The few numbers that fit kernels to a device."""

from dataclasses import asdict, dataclass

from strop.graph import InputError

WIDTHS = (1, 2, 4, 8, 16)


@dataclass(frozen=True)
class DeviceRecord:
    """Kernels ask this, never the device's name. Quantized layers give the same bits under every record."""

    width: int
    """Lanes of a vector."""
    rows: int
    """A product's tile holds this many output pixels,"""
    vectors: int
    """by this many vectors of output channels."""
    depth: int
    """Input channels that a product loads at once."""
    group: int
    """Work-items of a work-group."""
    chunk: int
    """Vectors that one work-item of a light kernel handles."""

    def __post_init__(self) -> None:
        for name, number in asdict(self).items():
            allowed = WIDTHS if name in ("width", "depth") else range(1, 17 if name in ("rows", "vectors") else 1025)
            if not isinstance(number, int) or number not in allowed:
                choices = f"one of {allowed}" if allowed is WIDTHS else f"from 1 to {allowed[-1]}"
                raise InputError(f"a device record's {name} must be {choices}, got {number!r}")

    @property
    def accumulators(self) -> int:
        """The sums that one work-item of a product keeps."""
        return self.width * self.rows * self.vectors


# A GPU has few registers for each work-item, and hides latency by running many of them.
MALI_LIKE = DeviceRecord(width=4, rows=4, vectors=2, depth=4, group=64, chunk=1)


def for_cpu(width: int) -> DeviceRecord:
    """A CPU runs a work-group as a loop, so one item with wide vectors takes the whole register file."""
    # With 16 registers: 12 sums, 2 of weights and 1 of data. The instruction set with 16 lanes has 32.
    return DeviceRecord(width, rows=6, vectors=4 if width == 16 else 2, depth=1, group=1, chunk=256)
