"""Which threads do what in the shader that sums rows by an index."""

from dataclasses import dataclass

from potluck.backends.vulkan.compiler.dispatch import TYPES, Dispatch, ceil_div, power_of_two
from potluck.backends.vulkan.compiler.kernels import fitting_threads
from potluck.backends.vulkan.compiler.program import ShaderProgram
from potluck.backends.vulkan.compiler.views import View
from potluck.devices.vulkan.adapters import Limits
from potluck.ir.sizes import Varying

_MARKS = 1 << 16  # Bits of shared memory: half of the least that a device has.


@dataclass(frozen=True)
class RowSums:
    """An embedding's gradient. Its operands are rows, as [places, columns], and where each is added."""

    operands: tuple[View, ...]
    rows: int  # Of the result.
    skipped: int  # The padding's row, which stays zero.

    def launch(self, program: ShaderProgram, limits: Limits) -> Dispatch:
        given, index = self.operands
        places, columns = given.shape
        threads = fitting_threads(min(max(power_of_two(ceil_div(columns, 4)), 32), 256), limits)
        # Every workgroup reads all the indices, so a large table takes several rows to each.
        together = min(ceil_div(self.rows, 2048), 32)
        span = ceil_div(places, _MARKS)
        constants = {
            "ROWS": together,
            "SPAN": span,
            "MOST_WORDS": _MARKS // 32 if type(places) is Varying else ceil_div(places, 32 * span),
            "TYPE": TYPES[given.dtype],
            "INDEX_TYPE": TYPES[index.dtype],
            "SKIPPED": self.skipped,
        }
        sizes = {
            "PLACES": places,
            "COLUMNS": columns,
            "ROW_STRIDE": given.strides[0],
            "COLUMN_STRIDE": given.strides[1],
            "RUN": given.run(1),
            "INDEX_STRIDE": index.strides[0],
        }
        return program.launch(
            "row_sums",
            constants,
            sizes,
            self.operands,
            threads=threads,
            width=program.width(columns, type(columns) is Varying),
            groups=ceil_div(self.rows, together) * ceil_div(columns, 4 * threads),
            count=self.rows,
        )
