import functools

import pytest


@pytest.fixture(scope="session")
def adapters(checkpoint, tmp_path_factory):
    """Family name -> its folder, and pairs of a request and its oracle: two adapters that differ in all, and none."""
    from tiny_adapters import save_adapter

    @functools.cache
    def make(family):
        folder, model = checkpoint(family)
        up = "" if family in ("qwen3-moe", "qwen3-next") else "|up_proj"  # PEFT would take it for that of the experts.
        some = {
            "target_modules": rf".*\.(c_attn|k_proj|v_proj{up}|fc2|c_fc)|lm_head",
            "r": 3,
            "use_rslora": True,
            "rank_pattern": {r"(layers|h)\.1\..*": 20, "v_proj": 1},
            "alpha_pattern": {"proj": 99, "k_proj": 2.5, "lm_head": 1},
        }
        return folder, [
            save_adapter(model, tmp_path_factory.mktemp("all")),
            save_adapter(model, tmp_path_factory.mktemp("some"), 1, **some),
            (None, model),
        ]

    return make
