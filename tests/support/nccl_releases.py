"""Real NCCL releases, from the index or, on a machine without one, from the folder TEST_NCCL_DIR."""

import os
from pathlib import Path

# The first release that wastes GPU memory in CUDA graphs.
LEAKY = "2.19.3"


def nccl_release(version):
    if folder := os.environ.get("TEST_NCCL_DIR"):
        return Path(folder, f"libnccl.so.{version}")
    from build_tools.fetch.archives import unzip
    from build_tools.fetch.index import list_files
    from build_tools.fetch.store import Store

    store = Store()
    wheel = next(f for f in list_files("nvidia-nccl-cu12") if str(f.version) == version and "x86_64" in f.filename)
    folder = store.cache.entry("test-nccl", version, lambda target: unzip(store.download(wheel), target))
    return folder / "nvidia/nccl/lib/libnccl.so.2"
