"""The `potluck` command: gathers the subcommands, and turns a user's mistake into one message."""

import pkgutil
import sys
import warnings
from importlib import import_module
from types import ModuleType

import typer

from potluck.cli import benchmarks, commands
from potluck.cli.output import printable
from potluck.errors import Error
from potluck.system.terminal import write_utf8


def _group(summary: str, package: ModuleType) -> typer.Typer:
    group = typer.Typer(
        no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
    )
    group.callback(help=summary)(lambda: None)
    for module in pkgutil.iter_modules(package.__path__):
        import_module(f"{package.__name__}.{module.name}").register(group)
    return group


def main() -> None:
    write_utf8()
    app = _group("Train and run PyTorch models on whatever devices you have.", commands)
    app.add_typer(_group("Measure potluck beside its rivals.", benchmarks), name="bench")
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {printable(str(message))}\n"
    try:
        app(prog_name="potluck", windows_expand_args=False)  # Or it would rewrite a prompt with a * or a $.
    except (Error, ValueError, OSError) as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)
