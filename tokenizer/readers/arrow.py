"""Parquet and Arrow tables, read in batches by pyarrow."""

import json
from collections.abc import Iterator
from typing import Any

from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.common.limits import MAX_LINE, MB
from tfm.tokenizer.readers.records import Number, Record, check_columns, flatten
from tfm.tokenizer.readers.source import Source

_BATCH_ROWS = 256  # few enough that a batch of whole books still fits into memory


def read_arrow(source: Source, format: str) -> Iterator[Record]:
    """The rows of a "parquet" or "arrow" file, with the values that a CSV file would give."""
    import pyarrow  # type: ignore[import-untyped]

    count = 0
    try:
        for batch in _batches(source, format):
            check_columns(source.name, batch.num_columns)
            batch.validate(full=True)  # a damaged file could otherwise be read out of bounds
            classes = _class_names(batch.schema.metadata or {})
            for row in batch.to_pylist():
                count += 1
                where = f"{source.name}, record {count:,}"
                for column, names in classes.items():
                    if isinstance(row.get(column), int):
                        row[column] = names.get(row[column])  # -1 stands for no label
                yield Record(where, flatten(_plain(row, where)))
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        cause = str(error).partition("\n")[0][:120].rstrip(". ")
        raise TfmError(
            f"{source.name} is damaged or cut short ({cause}). Fetch or save it again."
        ) from error


def _batches(source: Source, format: str) -> Iterator[Any]:
    import pyarrow.ipc  # type: ignore[import-untyped]
    import pyarrow.parquet  # type: ignore[import-untyped]

    with source.path.open("rb") as file:
        if format == "parquet":
            # With a buffer, pyarrow reads a page at a time rather than a whole row group.
            table = pyarrow.parquet.ParquetFile(file, buffer_size=MB, pre_buffer=False)
            yield from table.iter_batches(_BATCH_ROWS, use_threads=False)
            return
        if source.first_bytes().startswith(b"ARROW1"):
            reader = pyarrow.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:  # the stream format, which Hugging Face's save_to_disk writes
            batches = pyarrow.ipc.open_stream(file)
        for batch in batches:
            for start in range(0, batch.num_rows, _BATCH_ROWS):
                yield batch.slice(start, _BATCH_ROWS)


def _class_names(metadata: dict[bytes, bytes]) -> dict[str, dict[int, str]]:
    """Hugging Face stores labels as numbers, and their names with the table."""
    try:
        features = json.loads(metadata[b"huggingface"])["info"]["features"]
        return {
            column: dict(enumerate(map(str, feature["names"])))
            for column, feature in features.items()
            if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
        }
    except (LookupError, TypeError, AttributeError, ValueError):
        return {}


def _plain(value: Any, where: str) -> Any:
    if isinstance(value, bytes):  # some writers store text as bytes; a picture is not text
        try:
            value = value.decode()
        except UnicodeDecodeError:
            return None
    if isinstance(value, str):
        if len(value) > MAX_LINE:
            raise TfmError(
                f"{where} has a cell that is over the limit of {MAX_LINE:,} characters. "
                "Split it, or check that this is the right file."
            )
        return value
    if isinstance(value, dict):
        return {str(key): _plain(item, where) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, where) for item in value]
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int | float):
        return Number(value) if value == value else None  # pandas writes NaN for nothing
    return str(value)  # a date, a time or a decimal
