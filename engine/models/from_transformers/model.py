"""A transformers model as the runner sees it.

Every row of a step goes in as a sequence of one token, with its position. Only attention, which is the engine's, sees
which rows belong together, so no module can carry anything from one request to another.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_utils import PreTrainedModel

from engine.attention.batch import Batch
from engine.attention.kv_cache import KVCache, LayerCache
from engine.layers.weights import Weights
from engine.models.family import ropes
from engine.models.from_transformers import attention, llama4, probes
from engine.models.from_transformers.attention import PagedAttention
from engine.models.from_transformers.loading import Loader
from engine.models.from_transformers.proof import Proof
from engine.models.from_transformers.skeleton import build_skeleton, refuse

# How far a row may stray, relative to its length, in exact float32 and with any rounding.
_EXACT, _ROUNDED = 1e-3, 0.05


class TransformersModel:
    cpu_replays = False
    states = ()
    _body: nn.Module
    _body_output: Any

    def __init__(self, whole: Any, weights: Weights, max_length: int) -> None:
        self._config, self._weights, self._length = whole, weights, max_length
        self._model = build_skeleton(whole, weights.dtype)
        loader = Loader(self._model, weights)
        self._layers: list[PagedAttention] = []
        proof = Proof(whole, max_length, weights.device)
        self._proof: Proof | None = proof
        with _hooked(self._model, GradientCheckpointingLayer, proof.witness_layer):
            self._run_own_forward(proof)
            self._replace_slow_modules()
            cache = KVCache(self.caches, weights.dtype, weights.device)
            cache.allocate(proof.blocks * len(cache.windows))
            for batch in proof.steps(len(cache.windows)):
                proof.witness("the logits", _unbarred(self.logits(self.whole(batch))))
        proof.conclude(_EXACT if weights.dtype == torch.float32 and not weights.checkpoint.is_quantised else _ROUNDED)
        self._proof, self.step_bytes = None, loader.step_bytes
        self.gpu_graphs = weights.device.type == "cuda" and not _waits_for_the_gpu(lambda: self.whole(batch))

    @property
    def caches(self) -> list[LayerCache]:
        return [layer.cache for layer in self._layers]

    def whole(self, batch: Batch) -> Tensor:
        self._batch, self._next_layers = batch, iter(self._layers)
        ids, positions = batch.token_ids.long()[:, None], batch.positions.long()[:, None]
        with _attending(self._attend):
            hidden: Tensor = self._body(input_ids=ids, position_ids=positions, use_cache=False)[0]
        return hidden[:, 0]

    def logits(self, hidden: Tensor) -> Tensor:
        """The model's own forward pass with its body left out, so that any scale or cap of the logits applies."""
        output = self._body_output(last_hidden_state=hidden[:, None])
        with probes.standing_in(self._body, lambda *_, **__: output):
            unread = hidden.new_zeros((len(hidden), 1), dtype=torch.int64)
            logits: Tensor = self._model(input_ids=unread, use_cache=False).logits
        return logits[:, 0]

    def _run_own_forward(self, proof: Proof) -> None:
        """It also shows what each call of attention needs, and which module is the body under the head."""
        reach = attention.Reach(self._config, self._length, self._weights.device)
        paths = {module: path for path, module in self._model.named_modules()}

        def attend(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **options: Any) -> Tensor:
            rows = [proof.witness("attention's inputs", each[0].transpose(0, 1)) for each in (q, k, v)]
            place = self._weights / paths[module]
            self._layers.append(PagedAttention(self._config, place, rows, reach(attention_mask), options))
            out = attention.own_attention(module, q, k, v, attention_mask, **options)
            proof.witness("attention's output", out[0], every_row=True)
            return out

        def note_body(module: nn.Module, _inputs: Any, output: Any) -> None:
            """The outermost ends last."""
            if "last_hidden_state" in output and "logits" not in output:
                self._body, self._body_output = module, type(output)

        attention.use_attention(self._model, attention.MASKED)
        with _attending(attend), _hooked(self._model, PreTrainedModel, note_body):
            logits = self._model(input_ids=proof.tokens[None], use_cache=False).logits[0]
        attention.use_attention(self._model, attention.PAGED)
        if not self._layers:
            refuse(self._config, "it goes around transformers' attention interface")
        if logits.shape != (len(proof.tokens), self._config.get_text_config().vocab_size):
            refuse(self._config, "it does not give one logit for each token of its vocabulary")
        proof.witness("the logits", _unbarred(logits))

    def _attend(self, _module: nn.Module, q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any) -> Tensor:
        rows = [each[:, :, 0] for each in (q, k, v)]
        if self._proof:
            rows = [self._proof.witness("attention's inputs", each) for each in rows]
        out = next(self._next_layers)(rows[0], rows[1], rows[2], self._batch).to(v.dtype)
        if self._proof:
            out = self._proof.witness("attention's output", out, every_row=True)
        return out[:, None]

    def _replace_slow_modules(self) -> None:
        """After the model's own pass, so that the proof covers these too."""
        llama4.scale_queries_by(self._model, lambda: self._batch.positions)
        kinds = {rope.get("rope_type") for rope in ropes(self._config.get_text_config())}
        for module in self._body.modules():
            name = type(module).__name__
            if any(tensor.is_meta for tensor in module.parameters(recurse=False)):
                continue
            if "Norm" in name and (norm := probes.fused_norm(module, self._weights.dtype)):
                module.forward = norm
            elif "Rotary" in name and kinds & {"dynamic", "longrope"}:
                module.forward = _tabulated(module.forward, self._length)


def _tabulated(rotary: Callable[..., Any], length: int) -> Callable[..., Any]:
    """These kinds of RoPE look at the longest position on the host, though within the context it changes nothing."""
    tables: dict[str, Any] = {}

    def forward(x: Tensor, position_ids: Tensor, *rest: Any, **options: Any) -> Any:
        if position_ids.ndim != 2:
            return rotary(x, position_ids, *rest, **options)
        if (key := repr((rest, options))) not in tables:
            tables[key] = rotary(x, torch.arange(length, device=x.device)[None], *rest, **options)
        return tree_map(lambda table: table[0][position_ids], tables[key])

    return forward


def _unbarred(logits: Tensor) -> Tensor:
    """Some models bar tokens with the lowest number that there is, which would hide any other difference."""
    return logits.masked_fill(logits < -1e4, 0)


def _waits_for_the_gpu(step: Callable[[], object]) -> bool:
    """A graph cannot hold a step that does."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        mode = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("warn")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    return any("called a synchronizing" in str(warning.message) for warning in caught)


@contextmanager
def _attending(function: Callable[..., Tensor]) -> Iterator[None]:
    token = attention.attending.set(function)
    try:
        yield
    finally:
        attention.attending.reset(token)


@contextmanager
def _hooked(model: nn.Module, kind: type[nn.Module], hook: Callable[..., None]) -> Iterator[None]:
    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, kind):
                hooks.enter_context(module.register_forward_hook(hook))
        yield
