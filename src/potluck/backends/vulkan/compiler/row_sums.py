"""Which threads do what in the shader that sums rows by an index."""

from dataclasses import dataclass

from potluck.backends.vulkan.compiler.dispatch import TYPES, Dispatch, ceil_div, power_of_two
from potluck.backends.vulkan.compiler.kernels import fitting_threads
from potluck.backends.vulkan.compiler.program import Program
from potluck.backends.vulkan.compiler.views import View
from potluck.devices.vulkan.adapters import Limits

_MARKS = 1 << 16  # Bits of shared memory: half of the least that a device has.


@dataclass(frozen=True)
class RowSums:
    """The rows, as [places, columns], and an index for each."""

    operands: tuple[View, ...]
    rows: int
    skipped: int

    def launch(self, program: Program, limits: Limits) -> Dispatch:
        given, index = self.operands
        places, columns = given.shape
        threads = fitting_threads(min(max(power_of_two(ceil_div(columns, 4)), 32), 256), limits)
        # Every workgroup reads all the indices, so a large table takes several rows to each.
        together = min(ceil_div(self.rows, 2048), 32)
        constants = {
            "PLACES": places,
            "COLUMNS": columns,
            "ROWS": together,
            "SPAN": ceil_div(places, _MARKS),
            "TYPE": TYPES[given.dtype],
            "ROW_STRIDE": given.strides[0],
            "COLUMN_STRIDE": given.strides[1],
            "WIDE": given.run(1) >= 4,
            "INDEX_TYPE": TYPES[index.dtype],
            "INDEX_STRIDE": index.strides[0],
            "SKIPPED": self.skipped,
        }
        groups, width = ceil_div(self.rows, together) * ceil_div(columns, 4 * threads), program.width(columns)
        return program.launch(
            "row_sums", constants, self.operands, threads=threads, width=width, groups=groups, count=self.rows
        )
