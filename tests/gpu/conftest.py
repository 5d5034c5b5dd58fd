import pytest

from support.back_ends import IS_TRITON

collect_ignore_glob = [] if IS_TRITON else ["test_*.py"]


@pytest.fixture(autouse=True)
def _unloaded():
    """Tests break the kernels, and must neither see nor leave a verdict on them."""
    from thinwire import kernels

    kernels._loaded.cache_clear()
    yield
    kernels._loaded.cache_clear()
