"""A plan for a sparse product: blocks of rows, each with a format and a device."""

from dataclasses import dataclass

from laplacer.errors import escape_controls
from laplacer.problem.units import format_bytes, format_seconds


@dataclass(frozen=True)
class Block:
    """`device` indexes `Layout.devices`. `columns` is the stretch of x that the block reads.

    `width` is the padded row length of ELL and HYB, or DIA's number of diagonals.
    """

    rows: range
    columns: range
    format: str
    width: int
    device: int
    nonzeros: int
    bytes: int
    predicted_time: float


@dataclass(frozen=True)
class Layout:
    """`device_times` add hand-over and moving the vectors to each device's blocks; 0 if it has none."""

    shape: tuple[int, int]
    devices: tuple[str, ...]
    blocks: tuple[Block, ...]
    device_times: tuple[float, ...]
    fitted: bool

    @property
    def predicted_time(self) -> float:
        """Seconds for one product with one vector: the slowest device's time."""
        return max(self.device_times)

    @property
    def devices_used(self) -> list[int]:
        return sorted({block.device for block in self.blocks})

    def __str__(self) -> str:
        table = [("rows", "format", "device", "non-zeros", "memory", "kernel time")] + [
            (
                f"{block.rows.start}:{block.rows.stop}",
                block.format.upper() + (f"({block.width})" if block.width else ""),
                f"{block.device} ({escape_controls(self.devices[block.device])})",
                f"{block.nonzeros:,}",
                format_bytes(block.bytes),
                format_seconds(block.predicted_time),
            )
            for block in self.blocks
        ]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        nonzeros = sum(block.nonzeros for block in self.blocks)
        lines = [
            f"{self.shape[0]:,} x {self.shape[1]:,} matrix with {nonzeros:,} non-zeros, "
            f"on {len(self.devices_used)} of {len(self.devices)} devices",
            *("  ".join(map(str.ljust, row, widths)).rstrip() for row in table),
            f"predicted time: {format_seconds(self.predicted_time)} a product "
            f"({'fitted model' if self.fitted else 'assumed rates, not fitted'})",
        ]
        return "\n".join(lines)
