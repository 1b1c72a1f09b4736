import functools

import pytest


@pytest.fixture(scope="session")
def quantised(tmp_path_factory):
    """Case and family -> (folder, the float32 model that it stands for)."""
    from quantised_models import CONFIGS, save_quantised

    @functools.cache
    def make(case, family="even"):
        folder = tmp_path_factory.mktemp("quantised")
        return folder, save_quantised(CONFIGS[family], case, folder)

    return make
