"""Which shader and tiles compute attention and its gradients.

No choice here depends on a length or on the batch, except that one query has a shader of its own.
"""

import enum
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from potluck.backends.vulkan.compiler.dispatch import TYPES, Dispatch, ceil_div, operand_slot, power_of_two
from potluck.backends.vulkan.compiler.kernels import fitting_threads
from potluck.backends.vulkan.compiler.program import ShaderProgram
from potluck.backends.vulkan.compiler.views import View
from potluck.devices.vulkan.adapters import Limits
from potluck.ir.attention import PAGE
from potluck.ir.sizes import Varying, marked_like

MAX_DEPTH = 512  # Of a head. One key and one value in fp32 are then a quarter of the least shared memory.
_SHORT = 1024  # A fixed number of keys up to this is never divided, which saves a dispatch.
_FACTORS = ("QUERY", "KEY", "VALUE", "GRADIENT")


class Pass(enum.IntEnum):
    """As in attention_tiles.glsl."""

    FORWARD = 0
    OF_QUERIES = 1
    OF_KEYS = 2
    OF_VALUES = 3


class Tiling(NamedTuple):
    shader: str
    threads: int
    own: int  # Rows that a workgroup keeps in registers.
    tile: int  # Rows that it streams at a time.
    word: int  # Elements.
    words: tuple[int, int]  # Of a key and of a value.
    tile_words: int
    constants: Mapping[str, int]
    other_bytes: int = 0  # Of shared memory.

    @property
    def shared_bytes(self) -> int:
        return 16 * self.tile_words + 8 * self.tile + 64 + self.other_bytes


def lanes_tiling(
    depths: tuple[int, int], packed: bool, threads: int, lanes: int, held: int, tile: int, unroll: int
) -> Tiling:
    """Teams of `lanes` threads, each with `held` rows."""
    word = 8 if packed else 4
    key, value = (ceil_div(depth, word * lanes) * lanes for depth in depths)
    shader, own = "attention_packed" if packed else "attention", threads // lanes * held
    constants = {"HELD": held, "LANES": lanes, "UNROLL": min(unroll, lanes)}
    return Tiling(shader, threads, own, tile, word, (key, value), tile * (key + value), constants)


def cooperative_tiling(depths: tuple[int, int], subgroups: int, tile: int, limits: Limits) -> Tiling:
    """Each subgroup keeps one block of rows."""
    assert limits.cooperative
    m, n, k = limits.cooperative
    key, value = (ceil_div(depth, 16) * 2 for depth in depths)
    words = max(tile * (key + value + 2), subgroups * m * 5)
    constants = {"BLOCK_M": m, "BLOCK_N": n, "BLOCK_K": k, "IN_PLACE": not limits.software}
    threads, own, passed = subgroups * limits.subgroup, subgroups * m, 2 * subgroups * m * k
    return Tiling(
        "attention_cooperative", threads, own, tile, 8, (key, value), words, constants, passed + 4 * own
    )


def _room(limits: Limits) -> int:
    """How many elements of its queries a thread can keep in registers, and as many sums.

    Vulkan does not say, but the subgroup's size tells Intel's GPUs and AMD's older ones from the rest.
    """
    if limits.software or limits.subgroup > 32:
        return 32
    return 64 if limits.subgroup == 32 else 16


def parts_of(batch: int, heads: int, keys: int) -> int:
    """Into how many parts one query's keys may be divided, to fill a large GPU. `heads` are the keys'."""
    if keys <= _SHORT and type(keys) is not Varying:
        return 1
    return marked_like(batch, min(max(ceil_div(512, batch * heads), 2), 32))


@dataclass(frozen=True)
class Attention:
    """One pass of attention. Its result is [batch, queries or keys, heads, depth].

    The operands have the `names` that attention.glsl gives them, and each is [batch, heads, rows, columns].
    """

    operands: tuple[View, ...]
    names: tuple[str, ...]
    scale: float
    softcap: float = 0.0
    causal: bool = False
    dropout: float = 0.0
    narrow: bool = False  # The operands stand for 16-bit tensors, so the products need not be fp32's.
    step: Pass | None = Pass.FORWARD  # None is the forward pass of one query.

    def with_second(self, normalizer: View) -> "Attention":
        column = normalizer.restride((*normalizer.shape, 1), (*normalizer.strides, 0))
        return replace(self, operands=(*self.operands, column), names=(*self.names, "NORMALIZER"))

    @cached_property
    def views(self) -> dict[str, View]:
        return dict(zip(self.names, self.operands, strict=True))

    @property
    def depths(self) -> tuple[int, int]:
        return int(self.views["KEY"].shape[3]), int(self.views["VALUE"].shape[3])

    @property
    def sharing(self) -> int:
        return int(self.views["QUERY"].shape[1] // self.views["KEY"].shape[1])

    @property
    def keys(self) -> int:
        """One past the last key that a span can reach."""
        table = self.views.get("PAGE_TABLE")
        return table.shape[3] * PAGE if table else self.views["KEY"].shape[2]

    @property
    def of_scores(self) -> bool:
        """Whether it needs the scores' gradient, which takes a third product."""
        return self.step in (Pass.OF_QUERIES, Pass.OF_KEYS)

    @property
    def is_narrow(self) -> bool:
        return self.narrow and all(self.views[n].dtype.itemsize == 2 for n in _FACTORS if n in self.views)

    def is_cooperative(self, limits: Limits) -> bool:
        if not (limits.cooperative and self.is_narrow and max(self.depths) <= 256):
            return False
        m, n, k = limits.cooperative
        return n <= k and m * n >= limits.subgroup and not limits.few_registers

    def is_slowed_by_loads(self, limits: Limits) -> bool:
        """An epilogue that reads other tensors made these kernels take up to 2.6 times as long on an H100."""
        return self.step is not None and self.is_cooperative(limits)

    def launch(self, program: ShaderProgram, limits: Limits) -> Dispatch:
        if self.step is None or not self.is_cooperative(limits):
            # A small subgroup has more registers for each thread on Intel, and cheaper shuffles on AMD.
            limits = replace(limits, subgroup=limits.least_subgroup or limits.subgroup)
        return self.decoding(program, limits) if self.step is None else self.tiled(program, limits)

    def decoding(self, program: ShaderProgram, limits: Limits) -> Dispatch:
        batch, heads = self.views["QUERY"].shape[0], self.views["KEY"].shape[1]
        word = 8 if all(self.views[name].dtype.itemsize == 2 for name in ("KEY", "VALUE")) else 4
        threads, constants = self.teams(word, limits)
        parts = self.views["PARTIAL"].shape[2] if "PARTIAL" in self.views else 1
        units = batch * heads * ceil_div(self.sharing, constants["ROWS"])
        dispatch = self.dispatch(
            program, "attention_decoding", threads, word, constants, {"PARTS": parts}, units * parts, units
        )
        return replace(dispatch, also_written=self.slots("PARTIAL", "FINISHED"))

    def teams(self, word: int, limits: Limits) -> tuple[int, dict[str, int]]:
        """The threads and constants of attention_decoding.comp."""
        lanes = min(power_of_two(ceil_div(max(self.depths), word)), limits.subgroup)
        held = ceil_div(max(self.depths), word * lanes) * word  # Of each row, by each thread.
        line = 16 * ceil_div(self.depths[1], 4) + 8  # The shared bytes of a row's sums in one subgroup.
        room = _room(limits) if limits.few_registers else max(_room(limits), 32)
        most = max(min(room // held, limits.shared_bytes // (2 * line), 8), 1)
        rows = ceil_div(self.sharing, ceil_div(self.sharing, most))
        threads = fitting_threads(min((2 if limits.software else 8) * limits.subgroup, 256), limits)
        while (
            threads > limits.subgroup and threads // limits.subgroup * rows * line >= limits.shared_bytes // 2
        ):
            threads //= 2
        loads = 1 if limits.software else max(_room(limits) // (16 if rows <= 4 else 32) * word // held, 1)
        whole = max(4 * loads * threads // lanes, 256) if "PARTIAL" in self.views else 0x7FFFFFFF
        by_head = rows > 1 and "PARTIAL" in self.views and not limits.software
        return threads, {
            "ROWS": rows,
            "LANES": lanes,
            "LOADS": loads,
            "WHOLE": whole,
            "SUBGROUP": limits.subgroup,
            "BY_HEAD": by_head,
        }

    def tiled(self, program: ShaderProgram, limits: Limits) -> Dispatch:
        assert self.step is not None
        batch, _, queries, _ = self.views["QUERY"].shape
        tiling = next(
            each
            for each in self.tilings(limits)
            if each.tile <= each.threads <= limits.threads and each.shared_bytes <= limits.shared_bytes
        )
        mask = self.views.get("MASK")
        constants = {
            "PASS": int(self.step),
            "OWN": tiling.own,
            "TILE": tiling.tile,
            "WORDS_0": tiling.words[0],
            "WORDS_1": tiling.words[1],
            "TILE_WORDS": tiling.tile_words,
            "PADDING": bool(mask and not any(mask.strides[1:3])),
            "DROPOUT": float(self.dropout),
            "SUBGROUP": limits.subgroup,
            **tiling.constants,
        }
        rows = self.keys if self.step >= Pass.OF_KEYS else queries * self.sharing
        groups = batch * self.views["KEY"].shape[1] * ceil_div(rows, tiling.own)
        dispatch = self.dispatch(
            program, tiling.shader, tiling.threads, tiling.word, constants, {}, groups, queries
        )
        return replace(dispatch, also_written=self.slots("NORMALIZER") if self.step == Pass.FORWARD else ())

    def tilings(self, limits: Limits) -> Iterator[Tiling]:
        """The best first. The last fits any device."""
        depths, depth = self.depths, max(self.depths)
        if limits.cooperative and self.is_cooperative(limits):
            m, _, k = limits.cooperative
            # NVIDIA runs only as many workgroups on a core as fit in 48 KiB together: two small or one large.
            shapes = [(64, 64)] if depth <= 64 else [(128, 64 if depth <= 128 else 32)]
            if limits.software:  # Lavapipe takes a subgroup's barrier for the whole workgroup's.
                shapes = [(m, k)]
            for own, tile in [*shapes, (64, 32), (64, 16)]:
                yield cooperative_tiling(depths, own // m, min(tile, 2 * limits.attention_tile), limits)
        # Longer sums would round too much. Intel gives an fp16 number a whole register.
        packed = self.is_narrow and limits.fp16_arithmetic and depth <= 128 and not limits.few_registers
        # With more threads, each holds less of the tile that is being loaded.
        wanted = 256 if limits.few_registers else 32 if limits.software and depth <= 64 else 128
        word, threads = 8 if packed else 4, fitting_threads(wanted, limits)
        room = _room(limits) // 2 if self.of_scores and not limits.software else _room(limits)
        # The most scores of each row that a thread holds.
        across = 1 if limits.software else 2 if _room(limits) < 64 else 8 if packed else 4
        for tile in (32, 16, 8, 4, 2):
            lanes = min(power_of_two(ceil_div(depth, 16)), limits.subgroup, tile)
            elements = ceil_div(depth, word * lanes) * word  # Of each row, in each thread.
            held = max(min(room // elements, 4), 1)
            if (tile // lanes <= across and tile <= limits.attention_tile) or tile == 2:
                yield lanes_tiling(
                    depths, packed, threads, lanes, held, tile, 8 if limits.subgroup >= 32 else 1
                )

    def slots(self, *names: str) -> tuple[int, ...]:
        return tuple(operand_slot(self.names.index(name)) for name in names if name in self.views)

    def dispatch(
        self,
        program: ShaderProgram,
        shader: str,
        threads: int,
        word: int,
        own_constants: Mapping[str, float],
        own_sizes: Mapping[str, int],
        groups: int,
        count: int,
    ) -> Dispatch:
        (depth, value_depth), (_, heads, slots, _) = self.depths, self.views["KEY"].shape
        constants = {
            "HEADS": int(heads),
            "SHARING": self.sharing,
            "DEPTH": depth,
            "VALUE_DEPTH": value_depth,
            "SCALE": float(self.scale),
            "SOFTCAP": float(self.softcap),
            "CAUSAL": self.causal,
            "WORD": word,
            "PAGE": PAGE,
            **own_constants,
        }
        sizes = {"KEYS": self.keys, **own_sizes}
        if "PAGE_TABLE" in self.views:
            sizes["PAGES"] = slots // PAGE
        for index, (name, view) in enumerate(self.views.items()):
            constants[f"{name}_SLOT"], constants[f"{name}_TYPE"] = operand_slot(index), TYPES[view.dtype]
            constants[f"{name}_WIDE"] = name in _FACTORS and view.run(3) >= word
            for axis, stride in zip(["BATCH", "HEAD", "ROW", "COLUMN"], view.strides, strict=True):
                sizes[f"{name}_{axis}"] = stride
        scores = math.prod(self.views["QUERY"].shape[:3]) * min(self.keys, slots)
        return program.launch(
            shader,
            constants,
            sizes,
            self.operands,
            threads=threads,
            width=program.width(depth if self.of_scores else value_depth, False),
            groups=groups,
            count=count,
            flops=2 * scores * (depth + value_depth + depth * self.of_scores),
        )
