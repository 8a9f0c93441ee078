"""The names and types of an output's columns, on a server."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conformance import KEPT_TYPES
from support import cli, job_file, tree


@pytest.mark.slow
def test_a_server_s_output_keeps_the_types_that_fit(servers, request):
    narrow = pa.schema({"shop": pa.int16(), "cents": pa.int8()})
    sales = pa.table({"shop": [1, 1, 2, 3, 4], "cents": [100, 100, 1, 1, 1]}, narrow)
    pq.write_table(sales, "sales.parquet")
    user = servers("embedded", request).user()
    for format in ("parquet", "pairs"):
        call = job_file(KEPT_TYPES), "sales.parquet", "--output-format", format
        user.cli("results", user.finished(*call).id, "-o", format)
        cli("run", *call, "-o", f"local-{format}")
        assert tree(format) == tree(f"local-{format}")
    columns = {"shop": pa.array([1, 2, 3, 4], pa.int16()), "cents": [200, 1, 1, 1]}
    assert pq.read_table("parquet").sort_by("shop") == pa.table(columns)
