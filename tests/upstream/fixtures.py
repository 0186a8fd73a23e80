"""A pytest plugin rather than a conftest.py, which `make test` would load."""

import pytest

from tests.chart.conftest import helm, render  # noqa: F401
from tests.upstream.releases import RELEASES, Judge

pytest.register_assert_rewrite("tests.upstream.cluster")


@pytest.fixture(scope="module", params=RELEASES)
def judge(request):
    started = Judge(request.param)
    with started.process:
        yield started
