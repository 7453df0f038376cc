from tests.edge.records.conftest import records_harness  # noqa: F401
