"""Run by `nox -s extras`, in the environment that it installs. Loads both extras together, as the engine would."""

import sys
from importlib import metadata

import torch

from engine.attention.xformers import _import_fmha


def main():
    fmha = _import_fmha()
    from flash_attn.cute import flash_attn_varlen_func  # noqa: F401
    from xformers import _cpp_lib

    # xformers only warns when its compiled library does not load against this torch.
    if failure := _cpp_lib._cpp_library_load_exception:
        sys.exit(f"error: xformers cannot load its library beside torch {torch.__version__}: {failure.exception}")
    if not fmha.cutlass.FwOp.is_available():
        sys.exit("error: xformers has no attention operator. Pin a release that ships its kernels.")
    for name in ("torch", "xformers", "flash-attn-4"):
        print(f"{name} {metadata.version(name)} loads")


if __name__ == "__main__":
    main()
