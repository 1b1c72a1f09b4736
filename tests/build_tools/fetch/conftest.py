import pytest
from checkout import cache_at
from loopback_mirror import Mirror, client

from build_tools.fetch.store import Store


@pytest.fixture
def mirror():
    with Mirror() as mirror:
        yield mirror


@pytest.fixture
def store(mirror, tmp_path):
    store = Store(cache_at(tmp_path / "cache"))
    store.client = client(mirror.index_url)
    return store
