"""Parquet files, and the Arrow files that the `datasets` library keeps, read a few rows at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from potluck.data.columns import KNOWN, Columns, fold
from potluck.data.containers.json_text import parse_json
from potluck.errors import Error

_ROWS = 256


def read_columnar(path: Path, columns: Columns) -> Iterator[tuple[str, dict[str, Any]]]:
    """Columns that no record uses, such as pictures, are not read: they hold only `...`."""
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise Error(f'{path} needs the pyarrow package. Install potluck with its "data" extra.') from None
    wanted, number = {*KNOWN, *(fold(column) for _, column in columns.pairs)}, 0
    try:
        with pyarrow.OSFile(str(path)) as file:
            if path.suffix.lower() == ".parquet":
                parquet = pyarrow.parquet.ParquetFile(file)
                names = parquet.schema_arrow.names
                batches = parquet.iter_batches(_ROWS, columns=[n for n in names if fold(n) in wanted])
            else:
                batches = pyarrow.ipc.open_stream(file)
                names = batches.schema.names
            for batch in batches:
                fields = [field for field in batch.schema if fold(field.name) in wanted]
                for row in batch.select([field.name for field in fields]).to_pylist() or [{}] * len(batch):
                    number += 1
                    values = {field.name: _plain(row[field.name], field.type) for field in fields}
                    yield f"row {number}", dict.fromkeys(names, ...) | values
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise Error(f"Could not read {path}: {reason}. Fetch or save it again.") from None


def _plain(value: Any, kind: Any) -> Any:
    """The value as JSON would hold it. Arrow gives each object the keys of all, with nulls to fill up."""
    if isinstance(value, str) and getattr(kind, "extension_name", "") == "arrow.json":
        return parse_json(value)
    if isinstance(value, dict):
        return {key: _plain(item, kind.field(key).type) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_plain(item, getattr(kind, "value_type", None)) for item in value]
    return value
