"""Arrow tables and record batches."""

import json
from collections.abc import Sequence
from typing import Any

import narwhals as nw
import numpy as np

from gpuscale.inputs.tables.base import (
    FrameTable,
    NewColumns,
    Numbers,
    each_column,
    gather,
    number_dtypes,
)

SPARK_SCHEMA = b"org.apache.spark.sql.parquet.row.metadata"
"""Spark's note of the old types, which it trusts over the file's own."""


class ArrowTable(FrameTable):
    def _read_names(self) -> list[Any]:
        return list(self.native.schema.names)

    def _take(self, places: Sequence[int]) -> Any:
        return self.native.select(places)

    def series(self, place: int) -> Any:
        import pyarrow as pa

        column = self.native.column(place)
        return column if isinstance(column, pa.ChunkedArray) else pa.chunked_array([column])

    def to_narwhals(self) -> nw.DataFrame[Any]:
        import pyarrow as pa

        table = self.native  # narwhals takes no record batch.
        return nw.from_native(pa.Table.from_arrays(table.columns, schema=table.schema))

    def numbers(self) -> Numbers:
        dtypes = number_dtypes(self.native.schema.types)
        return super().numbers() if dtypes is None else gather(self.native.columns, dtypes)

    def replace(self, new: Sequence[NewColumns]) -> Any:
        import pyarrow as pa

        table, changed = self.native, {}
        arrays, fields = table.columns, list(table.schema)
        for place, values in each_column(new):
            old = arrays[place]
            nulls = np.asarray(old.is_null()) if old.null_count else None
            arrays[place] = pa.array(values, mask=nulls)
            fields[place] = changed[fields[place].name] = fields[place].with_type(
                arrays[place].type
            )
        metadata = table.schema.metadata
        if metadata and b"pandas" in metadata:
            metadata[b"pandas"] = _with_new_types(metadata[b"pandas"], changed)
        if metadata:
            metadata.pop(SPARK_SCHEMA, None)
        return type(table).from_arrays(arrays, schema=pa.schema(fields, metadata))


def _with_new_types(pandas_metadata: bytes, fields: dict[str, Any]) -> str:
    """pandas notes each column's dtype, and would cast the scaled values back to it on reading."""
    notes = json.loads(pandas_metadata)
    for column in notes["columns"]:
        field = fields.get(column.get("field_name", column["name"]))
        if field is None:
            continue
        name, old = f"float{field.type.bit_width}", column["numpy_type"]
        if old.endswith("[pyarrow]"):
            dtype = f"{field.type}[pyarrow]"
        else:
            is_nullable = old.startswith(("Int", "UInt", "Float", "boolean"))
            dtype = name.capitalize() if is_nullable else name
        column.update(pandas_type=name, numpy_type=dtype, metadata=None)
    return json.dumps(notes)
