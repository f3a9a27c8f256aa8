"""A fixture for numeric tests. Importing it into a test file or a conftest turns it on."""

import pytest
from threadpoolctl import threadpool_limits


@pytest.fixture(scope="module", autouse=True)
def one_blas_thread():
    """On small matrices, further BLAS threads only spin, and take the cores from other tests."""
    with threadpool_limits(1):
        yield
