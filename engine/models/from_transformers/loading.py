"""Gives transformers' modules their weights. Matrices, tables and experts become the engine's own."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from engine.checkpoints.quantisation import ROUTER
from engine.checkpoints.tensors import FileCheckpoint
from engine.errors import ConfigError, option
from engine.layers import linear
from engine.layers.embedding import Embedding, embedding_and_head
from engine.layers.formats.loading import Projection
from engine.layers.mlp import MLP
from engine.layers.weights import Weights
from engine.models.from_transformers import llama4, probes
from engine.models.from_transformers.experts import GroupedExperts, is_experts
from engine.models.from_transformers.names import rename_tensors
from engine.models.from_transformers.skeleton import other_senses, refuse

_QKV = ("q_proj", "k_proj", "v_proj")
# With fewer outputs than this on each rank, a gather costs more than it saves.
_LEAST_SHARE = 8


class Loader:
    """Making one loads the model."""

    def __init__(self, model: Any, weights: Weights) -> None:
        self._model, self._weights, self._checkpoint = model, weights, weights.checkpoint
        self._matrix_bytes = 0
        self._experts: list[GroupedExperts] = []
        self._idle = other_senses(model)
        if isinstance(self._checkpoint, FileCheckpoint):
            rename_tensors(self._checkpoint, model)
            self._skip_ignored(self._checkpoint)
        in_float16 = model._keep_in_fp32_modules if weights.dtype == torch.float16 else None
        self._wide = [*(model._keep_in_fp32_modules_strict or ()), *(in_float16 or ())]
        self._compute_buffers()
        # The names of each tensor that the model was made with, and that a checkpoint stores.
        self._aliases: dict[Tensor, list[str]] = {}
        for name, tensor in model.state_dict(keep_vars=True).items():
            self._aliases.setdefault(tensor, []).append(name)
        self._read: dict[Tensor, Tensor] = {}
        llama4.adopt_experts_interface(model)
        self._take_tables()
        self._load(model, weights)

    @property
    def step_bytes(self) -> int:
        return self._matrix_bytes + sum(experts.step_bytes for experts in self._experts)

    def _skip_ignored(self, checkpoint: FileCheckpoint) -> None:
        patterns = self._model._keys_to_ignore_on_load_unexpected or ()
        for name in checkpoint.names:
            if any(re.search(pattern, name) for pattern in patterns):
                checkpoint.skip(name)

    def _compute_buffers(self) -> None:
        """Those that no checkpoint stores, such as RoPE's frequencies. Parameters have no memory to initialise."""
        for module in self._model.modules():
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
                module._buffers[name] = torch.zeros_like(buffer, device="cpu")
        for parameter in self._model.parameters():
            parameter._is_hf_initialized = True
        with torch.random.fork_rng(devices=[]):
            self._model.initialize_weights()

    def _take_tables(self) -> None:
        tokens, head = self._model.get_input_embeddings(), self._model.get_output_embeddings()
        if not (isinstance(tokens, nn.Embedding) and isinstance(head, nn.Linear)):
            refuse(self._model.config, "it has no single table of tokens, or no single head")
        paths = {module: path for path, module in self._model.named_modules()}
        places, (count, size) = (self._weights / paths[tokens], self._weights / paths[head]), tokens.weight.shape
        if head.weight.shape == tokens.weight.shape:
            table, output = embedding_and_head(*places, count, size, tied=head.weight is tokens.weight)
        else:
            table, output = Embedding(places[0], count, size), Embedding(places[1], *head.weight.shape)
            table.adapt_lookups(places[0])
            output.adapt_logits(places[1])
        _put_beneath(tokens, nn.Embedding, lambda ids: table(ids.flatten().int()).view(*ids.shape, -1))
        logits = _by_rows(lambda x: output.logits(x) if head.bias is None else output.logits(x) + head.bias)
        if probes.is_linear(head):
            vars(head)["forward"] = logits
        else:
            _put_beneath(head, nn.Linear, logits)
        self._matrix_bytes += output.matrices[0].nbytes
        self._release(tokens, "weight")
        self._release(head, "weight")

    def _load(self, module: Any, place: Weights) -> None:
        if place.prefix.removesuffix(".") in self._idle:
            place.skip()
            return
        if is_experts(module):
            module.forward = experts = GroupedExperts(module, place)
            self._experts.append(experts)
            self._release(module, *experts.names)
        elif self._is_matrix(module, place):
            self._take_matrices([module], [place])
        elif mlp := probes.gated_mlp(module):
            self._take_mlp(module, place, *mlp)
        else:
            self._take_qkv([getattr(module, name, None) for name in _QKV], [place / name for name in _QKV])
        self._read_the_rest(module, place)
        for name, child in module.named_children():
            self._load(child, place / name)

    def _is_matrix(self, module: Any, place: Weights) -> bool:
        """One that is still to be loaded. The few that transformers keeps in float32 stay with torch."""
        if getattr(module, "weight", None) not in self._aliases or not probes.is_linear(module):
            return False
        return self._dtype(module.weight, place.prefix + "weight") == place.dtype

    def _take_qkv(self, modules: list[Any], places: list[Weights]) -> None:
        plain = all(map(self._is_matrix, modules, places)) and all(isinstance(each, nn.Linear) for each in modules)
        if plain and len({(each.in_features, each.bias is None) for each in modules}) == 1:
            self._take_matrices(modules, places)

    def _take_matrices(self, modules: list[Any], places: list[Weights]) -> None:
        """As one product. The ranks split its outputs and gather them, which is right whatever reads them next."""
        group, parts = self._weights.runtime.group, []
        for module, place in zip(modules, places, strict=True):
            flipped = isinstance(module, Conv1D)
            outputs, inputs = module.weight.shape[:: -1 if flipped else 1]
            parts.append(Projection(replace(place, transposed=flipped), outputs, range(outputs)))
            layer = place.prefix.removesuffix(".")
            # The code around a router often reads its weight, and that is small.
            if not re.match(ROUTER, layer) or self._checkpoint.scheme(layer):
                self._release(module, "weight")
        product: Callable[[Tensor], Tensor]
        bias = modules[0].bias is not None
        if group.size > 1 and min(part.outputs for part in parts) >= _LEAST_SHARE * group.size:
            product = matrix = linear.GatheredOutputs(parts, inputs, bias=bias)
        else:
            product = matrix = linear.split_by_output(parts, inputs, bias=bias)  # type: ignore[assignment]
        self._matrix_bytes += matrix.nbytes
        joined = _Joined(_by_rows(product), [part.outputs for part in parts])
        for index, module in enumerate(modules):
            module.forward = partial(joined, index) if len(modules) > 1 else _by_rows(product)

    def _take_mlp(self, module: Any, place: Weights, ups: list[str], activation: str) -> None:
        places = {name: place / name for name in (*ups, "down_proj")}
        if not all(self._is_matrix(getattr(module, name), each) for name, each in places.items()):
            return
        *up, down = places.values()
        (size, inner), bias = module.down_proj.weight.shape, module.down_proj.bias is not None
        mlp = MLP(up[0].split(2) if len(up) == 1 else up, down, size, inner, activation, bias=bias)
        module.forward = _by_rows(mlp)
        self._matrix_bytes += mlp.step_bytes
        for name in places:
            self._release(getattr(module, name), "weight")

    def _release(self, module: Any, *names: str) -> None:
        """Code may ask a weight for its type or device. If any reads its values, the proof meets NaN."""
        for name in names:
            nan = self._weights.empty().fill_(torch.nan).expand(module._parameters[name].shape)
            module._parameters[name] = nn.Parameter(nan, requires_grad=False)

    def _read_the_rest(self, module: Any, place: Weights) -> None:
        for name, parameter in module._parameters.items():
            if parameter in self._aliases:
                self._check_not_quantised(module, place, parameter)
                module._parameters[name] = nn.Parameter(self._tensor(parameter), requires_grad=False)
        for name, buffer in module._buffers.items():
            if buffer is not None:
                stored = buffer in self._aliases and isinstance(self._checkpoint, FileCheckpoint)
                module._buffers[name] = self._tensor(buffer) if stored else buffer.to(place.device)

    def _check_not_quantised(self, module: Any, place: Weights, parameter: Tensor) -> None:
        kind, layer = type(module).__name__, place.prefix.removesuffix(".")
        own_experts = re.search("Expert(?!Norm)", kind) and not is_experts(module) and parameter.ndim > 1
        if own_experts and self._checkpoint.scheme(layer):
            raise ConfigError(
                f"{option('quantization')} cannot apply to {layer}: {kind} goes around transformers' interface for "
                "experts. Leave it out, and use ordinary weights."
            )

    def _tensor(self, like: Tensor) -> Tensor:
        """One that modules share may be stored under any of its names."""
        if like not in self._read:
            names = self._aliases[like]
            name, *copies = [each for each in names if self._checkpoint.describe(each) is not None] or names
            out = torch.empty(like.shape, dtype=self._dtype(like, name), device=self._weights.device)
            view = torch.atleast_1d(out)
            self._checkpoint.read(name, tuple(view.shape), (), view)
            for copy in copies:
                if self._checkpoint.equal(name, copy):
                    self._checkpoint.skip(copy)
            self._read[like] = out
        return self._read[like]

    def _dtype(self, like: Tensor, name: str) -> torch.dtype:
        wide = like.is_floating_point() and any(re.search(pattern, name) for pattern in self._wide)
        return torch.float32 if wide else like.dtype


class _Joined:
    """Projections that usually get the same input. The first call works all of them out."""

    def __init__(self, product: Callable[[Tensor], Tensor], sizes: list[int]) -> None:
        self._product, self._sizes = product, sizes
        self._input: Tensor | None = None
        self._left: dict[int, Tensor] = {}

    def __call__(self, index: int, x: Tensor) -> Tensor:
        if x is not self._input or index not in self._left:
            self._left = dict(enumerate(self._product(x).split(self._sizes, -1)))
        result = self._left.pop(index)
        self._input = x if self._left else None
        return result


def _put_beneath(module: nn.Module, base: type[nn.Module], function: Callable[[Tensor], Tensor]) -> None:
    """In the place of `base.forward`, so that a subclass that scales the result still does."""
    ours = type(base.__name__, (base,), {"forward": staticmethod(function)})
    module.__class__ = ours if type(module) is base else type(type(module).__name__, (type(module), ours), {})


def _by_rows(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: function(x.reshape(-1, x.shape[-1]).contiguous()).unflatten(0, x.shape[:-1])
