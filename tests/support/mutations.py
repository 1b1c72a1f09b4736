"""Seeded damage to settings, tensors and files, for readers that must give a result or a clear error."""

import copy
import random
import resource
from contextlib import contextmanager

import psutil
import torch

_VALUES = [None, True, -1, 0, 8, 17, 2**30, 10**400, 0.5, 1e300, float("nan")]
_VALUES += ["", "group", "re:[", "\0\udc80", [], [[]], [1, 16], ["x"], {}, {"x": 1}, {"": 2**30}]
_TYPES = [torch.bool, torch.int8, torch.int32, torch.half, torch.double, torch.float8_e5m2, torch.complex64]
_TENSORS = [
    lambda tensor: tensor.flatten()[0],
    lambda tensor: tensor.flatten()[:0],
    lambda tensor: tensor.flatten(),
    lambda tensor: tensor[None],
    lambda tensor: torch.atleast_1d(tensor)[1:],
    lambda tensor: tensor.t(),
    lambda tensor: torch.randint(256, (tensor.nbytes,)).byte().view(tensor.dtype).view_as(tensor),
    lambda tensor: torch.zeros(tensor.shape or 1, dtype=torch.uint8).view(torch.float4_e2m1fn_x2),
    *(lambda tensor, dtype=dtype: tensor.to(dtype) for dtype in _TYPES),
]
_WHOLE_FIELDS = [b"\xff" * 8, b"\xff\xff\xff\x7f", b"\0" * 4]
_MORE_MEMORY = 2**29


def outcomes(seeds, attempt, refusal):
    """What `attempt(chance)` returns for these seeds, with "refused" for that error. It gets little memory."""
    found = set()
    with _capped():
        for seed in seeds:
            torch.manual_seed(seed)
            try:
                found.add(attempt(random.Random(seed)))
            except refusal:
                found.add("refused")
            except Exception as error:
                raise AssertionError(f"seed {seed} raised {error!r}") from error
    return found


def mutated_settings(settings, chance):
    settings = copy.deepcopy(settings)
    container, key = chance.choice(list(_places(settings)))
    if chance.random() < 0.1:
        del container[key]
    else:
        container[key] = chance.choice(_VALUES)
    return settings


def mutated_tensors(tensors, chance):
    """One is changed, dropped, or renamed by losing or doubling a level."""
    tensors = dict(tensors)
    tensor = tensors.pop(name := chance.choice(sorted(tensors)))
    if (luck := chance.random()) < 0.75:
        tensors[name] = chance.choice(_TENSORS)(tensor).contiguous()
    elif luck < 0.9:
        at = chance.randrange(len(levels := name.split(".")))
        levels[at : at + 1] *= chance.choice([0, 2])
        tensors[".".join(levels)] = tensor
    return tensors


def mutated_bytes(content, chance, tables=()):
    """Most of the damage falls on the start, where a format describes the rest, or else all on the ranges `tables`."""
    content = bytearray(content)
    for _ in range(chance.randint(1, 4 if tables else 3)):
        at = chance.choice(chance.choice(tables)) if tables else int(len(content) * chance.random() ** 4)
        patches = [bytes([byte]) for byte in (content[at] ^ 1 << chance.randrange(8), *b"\0\xff9")]
        patch = chance.choice(patches + (_WHOLE_FIELDS if tables else []))[: len(content) - at]
        content[at : at + len(patch)] = patch
    return bytes(content[: chance.randrange(len(content))] if chance.random() < 0.1 else content)


def mutate_file(path, chance):
    path.write_bytes(mutated_bytes(path.read_bytes(), chance))


def _places(value):
    """Each container in some JSON, with each of its keys."""
    for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from _places(value[key])


@contextmanager
def _capped():
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + _MORE_MEMORY, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, limits)
