import functools
import shutil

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


@pytest.fixture
def copied(quantised, tmp_path):
    """A copy of a case's checkpoint with other tensors. None removes one."""
    from safetensors.torch import load_file, save_file

    def make(case, changes=None):
        folder = shutil.copytree(quantised(case)[0], tmp_path / "copied", dirs_exist_ok=True)
        tensors = load_file(quantised(case)[0] / "model.safetensors") | (changes or {})
        kept = {name: tensor.contiguous() for name, tensor in tensors.items() if tensor is not None}
        save_file(kept, folder / "model.safetensors")
        return folder

    return make
