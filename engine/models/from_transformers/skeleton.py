"""transformers' model for a config, with no weights yet, and the reasons for which one cannot run."""

import copy
import inspect
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import nn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

from engine.errors import EngineError, ModelError

_PLAIN_LAYERS = {"attention", "full_attention", "sliding_attention", "chunked_attention"}
_RECURRENT_LAYERS = re.compile("linear|mamba|conv|hybrid|recurrent")
_RECURRENT = "it has recurrent or convolution layers, whose state the engine does not keep"
_SENSES = re.compile("audio|image|vision|visual")


def refuse(config: Any, reason: str) -> NoReturn:
    raise ModelError(f"This {config.model_type} model cannot run through transformers: {reason}. Use another model.")


@contextmanager
def refusing_failures(config: Any) -> Iterator[None]:
    """transformers' modules may fail in any way on a config that they do not expect, or on the engine's inputs."""
    try:
        yield
    except (EngineError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        if isinstance(error, OSError) or "can't allocate memory" in str(error):
            raise
        refuse(config, f"its code fails with {type(error).__name__}: {' '.join(str(error).split()).rstrip('.')}")


def build_skeleton(whole: Any, dtype: torch.dtype) -> Any:
    """On the meta device. Whatever the structure alone rules out is refused."""
    text = whole.get_text_config()
    if others := sorted(set(getattr(text, "layer_types", None) or ()) - _PLAIN_LAYERS):
        recurrent = any(map(_RECURRENT_LAYERS.search, others))
        refuse(whole, _RECURRENT if recurrent else f"it has {others[0]} layers, which the engine's attention lacks")
    mappings = [MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING][:: 1 if text is whole else -1]
    with refusing_failures(whole), torch.device("meta"):
        kind: Any = next((each[type(whole)] for each in mappings if type(whole) in each), None)
        if kind is None:
            refuse(whole, "it is not a causal language model")
        config = copy.deepcopy(whole)
        for each in (config, config.get_text_config()):
            vars(each).update(return_dict=True, output_router_logits=False, output_hidden_states=False)
        model = kind._from_config(config, dtype=dtype, attn_implementation="eager", experts_implementation="eager")
    _check_structure(whole, model)
    return model.eval()


def other_senses(model: Any) -> list[str]:
    """The paths of the parts that lie beside the text model, such as a vision tower."""
    decoder, head = model.get_decoder(), model.get_output_embeddings()
    if model.config.get_text_config() is model.config or decoder is model:
        return []
    levels = next(path for path, module in model.named_modules() if module is decoder).split(".")
    around = [levels[:depth] for depth in range(len(levels))]
    parts = (
        (".".join([*outer, name]), part)
        for outer in around
        for name, part in model.get_submodule(".".join(outer)).named_children()
    )
    return [path for path, part in parts if {decoder, head}.isdisjoint(part.modules())]


def _check_structure(whole: Any, model: Any) -> None:
    beside = tuple(f"{path}." for path in other_senses(model))
    modules = [each for path, each in model.named_modules() if not (path.startswith(beside) or _SENSES.search(path))]
    if getattr(model, "_is_stateful", False) or any(isinstance(module, nn.Conv1d) for module in modules):
        refuse(whole, _RECURRENT)
    if not any(hasattr(sys.modules[type(module).__module__], "ALL_ATTENTION_FUNCTIONS") for module in modules):
        refuse(whole, "it goes around transformers' attention interface")
    if not any("position_ids" in inspect.signature(module.forward).parameters for module in modules):
        refuse(whole, "it cannot be told its tokens' positions")
