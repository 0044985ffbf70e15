"""Write the part of the Vulkan registry that the backend calls, as `registry.json`.

Every `Vk...` structure, `vk...` command and `VK_...` constant named in the backend or its tests is looked up
in the `vulkan-object` package. Run this after naming a new one; `--check` only compares.
"""

import json
import re
import sys
from pathlib import Path
from typing import Any

from vulkan_object import get_vulkan_object

SOURCE = Path(__file__).parents[1] / "src/potluck"
BINDINGS = SOURCE / "devices/vulkan"
TESTS = Path(__file__).parents[1] / "tests/backends/vulkan"
SCALARS = {
    "char": "char",
    "float": "float",
    "int32_t": "int32",
    "size_t": "size_t",
    "uint8_t": "uint8",
    "uint32_t": "uint32",
    "uint64_t": "uint64",
    "VkBool32": "uint32",
    "VkDeviceAddress": "uint64",
    "VkDeviceSize": "uint64",
}


def extract() -> dict[str, Any]:
    registry = get_vulkan_object()
    source = "\n".join(path.read_text() for path in [*SOURCE.rglob("*.py"), *TESTS.rglob("*.py")])
    names = sorted(set(re.findall(r"\b(?:Vk[A-Z]|vk[A-Z]|VK_)\w+", source)))
    values = {name: constant.value for name, constant in registry.constants.items()}
    values |= {field.name: field.value for enum in registry.enums.values() for field in enum.fields}
    values |= {flag.name: flag.value for mask in registry.bitmasks.values() for flag in mask.flags}
    structures: dict[str, Any] = {}

    def type_of(name: str, pointer: bool = False) -> str:
        if pointer or name.startswith("PFN_"):
            return "void_p"
        if name in registry.handles:
            return "void_p" if registry.handles[name].dispatchable else "uint64"
        if name in registry.enums:
            return "int32"
        if name in registry.flags or name in registry.bitmasks:
            return f"uint{(registry.flags.get(name) or registry.bitmasks[name]).bitWidth}"
        if name in SCALARS:
            return SCALARS[name]
        structure = registry.structs[name]
        fields = [
            " ".join(
                [member.name, type_of(member.type, member.pointer)]
                + [str(values.get(size, size)) for size in member.fixedSizeArray]
            )
            for member in structure.members
        ]
        structures[name] = {"tag": values.get(structure.sType), "fields": ", ".join(fields)}
        return name

    commands = {}
    for name in names:
        if name in registry.structs:
            type_of(name)
        elif command := registry.commands.get(name):
            result = command.returnType
            result = result if result in ("void", "VkResult") else type_of(result)
            commands[name] = " ".join([result, *(type_of(p.type, p.pointer) for p in command.params)])
    return {
        "commands": commands,
        "constants": {name: values[name] for name in names if name in values},
        "errors": {str(f.value): f.name for f in registry.enums["VkResult"].fields if f.value < 0},
        "structures": structures,
    }


def main() -> None:
    text, target = json.dumps(extract(), indent=1, sort_keys=True) + "\n", BINDINGS / "registry.json"
    if "--check" not in sys.argv:
        target.write_text(text)
    elif target.read_text() != text:
        sys.exit(f"{target} is out of date. Run tools/vulkan_bindings.py.")


if __name__ == "__main__":
    main()
