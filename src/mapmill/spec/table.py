"""The settings of one output's columns, as plain data that needs no Arrow."""

from collections.abc import Iterable

from msgspec import Struct

from mapmill.spec.formats import TABLE_FORMATS

ONLY_PARTITIONS = (
    "partition_by names every column, and a Parquet file needs one of its own: add a column, "
    "or partition by fewer"
)

# The outputs to which `output_columns` and `output_schema` apply. A Result is stored as `pairs`.
COLUMN_FORMATS = (*TABLE_FORMATS, "jsonl", "json", "pairs")


class SourceTypes(Struct, frozen=True, array_like=True):
    """The Arrow types of an input's columns, or of the arrays that a batch mapper has yielded."""

    # A serialized schema. A mapper's has the fields "key" and "value".
    schema: bytes
    # The mapper's step, and whether its batch was made of Python values, with inferred types.
    step: int | None = None
    is_inferred: bool = False


def in_order(sources: Iterable[SourceTypes]) -> tuple[SourceTypes, ...]:
    """Each once, in an order that does not depend on which task has met it."""
    return tuple(sorted(set(sources), key=lambda s: (s.schema, str(s.step), s.is_inferred)))


class OutputTable(Struct, frozen=True, omit_defaults=True):
    """The names, types and partitioning of one output's columns."""

    # Names for the flattened key and value, from `output_columns` or else `output_schema`.
    columns: tuple[str, ...] = ()
    # `output_schema`, serialized by Arrow.
    schema: bytes = b""
    partition_by: tuple[str, ...] = ()
    # The last step with a mapper that leads to the output, and that no reducer has since computed
    # new values.
    last_mapper: int | None = None
    keeps_values: bool = False
    # What the run has found. A column keeps such a type, unless it is among the misfits: the
    # columns with a value that does not fit.
    sources: tuple[SourceTypes, ...] = ()
    misfits: tuple[str, ...] = ()
    # A shuffle has had None beside other keys, so None is a key too unless no pair has another.
    null_group: bool = False

    @property
    def is_declared(self) -> bool:
        """Whether the job says what the columns are."""
        return bool(self.columns or self.schema)


class TypeFindings(Struct, frozen=True, omit_defaults=True):
    """How one task's pairs have fitted the source types."""

    # How many SourceTypes the task knew of when it began to write.
    sources: int = 0
    # The columns that have fitted in some batch, and those that have not in some batch.
    kept: tuple[str, ...] = ()
    misfits: tuple[str, ...] = ()
