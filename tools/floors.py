"""Print the oldest release that pyproject.toml accepts of each dependency but torch, as pip's constraints."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
for requirements in (project["dependencies"], *project["optional-dependencies"].values()):
    for requirement in requirements:
        if (floor := re.match(r"([\w-]+)>=([\d.]+)", requirement)) and floor[1] != "torch":
            print(f"{floor[1]}=={floor[2]}")
