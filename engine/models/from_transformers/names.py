"""Shows a checkpoint's tensors as transformers' modules expect them, by transformers' own rules."""

from collections.abc import Iterator
from itertools import accumulate, pairwise
from operator import attrgetter, itemgetter
from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter

from engine.checkpoints.tensors import FileCheckpoint, View
from engine.models.from_transformers.skeleton import other_senses, refuse


def rename_tensors(checkpoint: FileCheckpoint, model: Any) -> None:
    rules = _Rules(model)
    checkpoint.rename([view for name in checkpoint.names for view in rules.views(name, checkpoint)])


class _Rules:
    def __init__(self, model: Any) -> None:
        rules = get_model_conversion_mapping(model)
        self._converters: list[Any] = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self._renamings = [rule for rule in rules if not isinstance(rule, WeightConverter)]
        self._model, self._idle = model, tuple(f"{path}." for path in other_senses(model))
        self._own: dict[str, Tensor] = model.state_dict()
        outer, inner = ({name.partition(".")[0] for name in each.state_dict()} for each in (model, model.base_model))
        self._inner = inner - outer

    def views(self, stored: str, checkpoint: FileCheckpoint) -> Iterator[View]:
        name = self._renamed(stored)
        layer, _, tensor = stored.rpartition(".")
        # A rule may name only the weight, and its codes and scales must follow it.
        if name not in self._own and (weight := self._renamed(f"{layer}.weight")).endswith(".weight"):
            name = weight.removesuffix("weight") + tensor if weight in self._own else name
        for rule in () if name.startswith(self._idle) else self._converters:
            target, matched = rule.rename_source_key(name)
            # Experts that transformers would stack are read from where each lies.
            if matched is not None and type(rule.operations[0]).__name__ != "MergeModulelist":
                described = checkpoint.describe(stored)
                assert described is not None
                yield from self._converted(stored, described, rule, target)
                return
        yield View(name, stored)

    def _renamed(self, name: str) -> str:
        for rule in self._renamings:
            name, _ = rule.rename_source_key(name)
        # The base model may have been saved on its own.
        return f"{self._model.base_model_prefix}.{name}" if name.partition(".")[0] in self._inner else name

    def _converted(self, stored: str, tensor: Tensor, rule: Any, first: str) -> list[View]:
        targets = [first.replace(rule.target_patterns[0], pattern) for pattern in rule.target_patterns]
        step, kinds = rule.operations[0], [type(step).__name__ for step in rule.operations]
        if any(name not in self._own for name in targets):
            return [View(stored, stored)]  # It is then unused, and judged as such.
        if kinds == ["Transpose"]:
            as_it_is = step.check_dims and tensor.shape == self._own[first].shape
            return [View(first, stored) if as_it_is else View(first, stored, attrgetter("mT"))]
        bounds = [0, *accumulate(len(self._own[name]) for name in targets)]
        if kinds not in (["Chunk"], ["Split"]) or step.dim or bounds[-1] != len(tensor):
            refuse(self._model.config, f"transformers rearranges {stored} as it loads, in a way that the engine lacks")
        return [
            View(name, stored, itemgetter(slice(*span))) for name, span in zip(targets, pairwise(bounds), strict=True)
        ]
