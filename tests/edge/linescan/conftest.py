from contextlib import ExitStack

import pytest

from tests.support.line import LineHarness


@pytest.fixture
def line(tmp_path, tiny_bundle):
    with ExitStack() as cleanup:
        yield LineHarness(tmp_path, tiny_bundle, None, cleanup)
