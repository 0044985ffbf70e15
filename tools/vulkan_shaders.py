"""Compile the Vulkan backend's GLSL to the SPIR-V that ships with it.

Given a shader's name, only that one is compiled. `--check` only compares.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

BACKEND = Path(__file__).parents[1] / "src/potluck/backends/vulkan"
GLSLANG = "16.6.0"  # Other versions give other bytes.
INSTALL = (
    f"Install it with `micromamba create -p DIR -c conda-forge glslang={GLSLANG}`, and put DIR/bin on PATH."
)


def compile_shader(source: Path) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        target = Path(folder, "shader.spv")
        for command in (
            [
                "glslang",
                "--quiet",
                "--keep-uncalled",
                "--target-env",
                "vulkan1.2",
                "-o",
                str(target),
                source.name,
            ],
            ["spirv-val", "--target-env", "vulkan1.2", str(target)],
        ):
            if subprocess.run(command, cwd=source.parent).returncode:
                sys.exit(f"{command[0]} refused {source.name}.")
        return target.read_bytes()


def main() -> None:
    if not shutil.which("glslang") or GLSLANG not in subprocess.getoutput("glslang --version"):
        sys.exit(f"This needs glslang {GLSLANG}. {INSTALL}")
    name = next((argument for argument in sys.argv[1:] if argument != "--check"), "*")
    fresh = {f"{path.stem}.spv": compile_shader(path) for path in (BACKEND / "shaders").glob(f"{name}.comp")}
    shipped = {path.name: path.read_bytes() for path in (BACKEND / "shaders/spirv").glob(f"{name}.spv")}
    stale = sorted(name for name in fresh | shipped if fresh.get(name) != shipped.get(name))
    if stale and "--check" in sys.argv:
        sys.exit(f"{', '.join(stale)}: not what the source compiles to. Run tools/vulkan_shaders.py.")
    for name in stale:
        if name in fresh:
            (BACKEND / "shaders/spirv" / name).write_bytes(fresh[name])
        else:
            (BACKEND / "shaders/spirv" / name).unlink()


if __name__ == "__main__":
    main()
