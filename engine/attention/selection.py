"""Backends by name."""

from importlib import metadata

import torch

from engine.attention.backend import Backend, NativeBackend
from engine.attention.flash_attn import FlashAttnBackend
from engine.attention.xformers import XformersBackend
from engine.errors import InstallationError

_EXTRAS: dict[str, tuple[str, type[Backend]]] = {
    "flash-attn": ("flash-attn-4", FlashAttnBackend),
    "xformers": ("xformers", XformersBackend),
}


def create_backend(name: str, device: torch.device, *, invariant: bool = False) -> Backend:
    """Only the native one can be `invariant`."""
    if name == "native":
        return NativeBackend(invariant=invariant)
    package, backend = _EXTRAS[name]
    install = f"Install the wheel's extra, pinion-engine[{name}], or use"
    try:
        metadata.version(package)
        if device.type != "cuda":
            raise InstallationError("it runs only on a GPU")
        return backend()
    except metadata.PackageNotFoundError as error:
        reason, cure = f"{error.name} is not installed", install
    except InstallationError as error:
        reason, cure = str(error), "Use"
    except (ImportError, OSError) as error:
        reason, cure = f"{package} does not import ({error})", install
    raise InstallationError(f'The {name} attention backend is not usable: {reason}. {cure} the "native" backend.')
