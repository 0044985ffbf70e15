"""Read a shipped SPIR-V module, and add calls to its empty functions."""

from array import array
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

# Opcodes, and one decoration, from the SPIR-V specification.
_NAME, _TYPE_INT, _CONSTANT, _NULL, _DECORATE, _SPEC_ID = 5, 21, 43, 46, 71, 1
_FUNCTION, _PARAMETER, _CALL, _RETURN = 54, 55, 57, 253
ADD, SUBTRACT, MULTIPLY, DIVIDE, REMAINDER = 128, 130, 132, 134, 137
_HEADER_WORDS, _BOUND = 5, 3


class Function(NamedTuple):
    id: int
    returns: int
    parameters: list[int]
    end: int  # The word at which its body returns.


class Module:
    def __init__(self, code: bytes) -> None:
        self.words = words = array("I", code)
        self.functions: dict[str, Function] = {}
        self.constant_ids: dict[str, int] = {}  # Of specialization constants, by their names in the source.
        names: dict[int, str] = {}
        at, self.first_function = _HEADER_WORDS, 0
        while at < len(words):
            opcode, end = words[at] & 0xFFFF, at + (words[at] >> 16)
            if opcode == _NAME:
                names[words[at + 1]] = code[4 * at + 8 : 4 * end].rstrip(b"\0").decode().partition("(")[0]
            elif opcode == _DECORATE and words[at + 2] == _SPEC_ID and words[at + 1] in names:
                self.constant_ids[names[words[at + 1]]] = words[at + 3]
            elif opcode == _TYPE_INT and (words[at + 2], words[at + 3]) == (32, 0):
                self.uint = words[at + 1]
            elif opcode == _FUNCTION:
                self.first_function = self.first_function or at
                function = Function(words[at + 2], words[at + 1], [], 0)
            elif opcode == _PARAMETER:
                function.parameters.append(words[at + 2])
            if opcode in (_FUNCTION, _RETURN):
                self.functions[names[function.id]] = function._replace(end=at)
            at = end


@cache
def shipped(shader: str) -> Module:
    return Module((Path(__file__).parents[1] / "shaders/spirv" / f"{shader}.spv").read_bytes())


class Patch:
    """Instructions to add to a module. Each method returns the id of its result."""

    def __init__(self, module: Module) -> None:
        self.module, self._bound = module, module.words[_BOUND]
        self._constants: dict[tuple[int, ...], int] = {}
        self._added: dict[int, list[int]] = {module.first_function: []}  # By the word that they go before.

    def enter(self, name: str) -> list[int]:
        """Add to this function from now on. Returns its parameters."""
        function = self.module.functions[name]
        self._body = self._added.setdefault(function.end, [])
        return function.parameters

    def number(self, value: int) -> int:
        return self._constant(_CONSTANT, self.module.uint, value & 0xFFFFFFFF)

    def null(self, like: str) -> int:
        """A zero of the type that a function returns."""
        return self._constant(_NULL, self.module.functions[like].returns)

    def compute(self, opcode: int, left: int, right: int) -> int:
        return self._add(self._body, opcode, self.module.uint, [left, right])

    def call(self, name: str, *arguments: int) -> int:
        function = self.module.functions[name]
        return self._add(self._body, _CALL, function.returns, [function.id, *arguments])

    def _constant(self, opcode: int, kind: int, *operands: int) -> int:
        if (key := (kind, *operands)) not in self._constants:
            self._constants[key] = self._add(self._added[self.module.first_function], opcode, kind, operands)
        return self._constants[key]

    def _add(self, place: list[int], opcode: int, kind: int, operands: Sequence[int]) -> int:
        place += [(3 + len(operands)) << 16 | opcode, kind, self._bound, *operands]
        self._bound += 1
        return self._bound - 1

    def code(self) -> bytes:
        words = self.module.words[:]
        for at in sorted(self._added, reverse=True):
            words[at:at] = array("I", self._added[at])
        words[_BOUND] = self._bound
        return words.tobytes()
