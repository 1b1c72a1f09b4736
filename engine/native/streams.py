"""The operator behind hyper-connections. Like those in `sparse`, it has a CUDA kernel and a plain form."""

from torch import Tensor

from engine.native.ops import _native

# `kStreams` in csrc/cuda/sparse/kernels.h.
_STREAMS = 4


def has_kernel(streams: Tensor) -> bool:
    return streams.is_cuda and streams.itemsize == 2 and streams.shape[1] == _STREAMS and streams.shape[2] % 8 == 0


def mix_streams(
    streams: Tensor, result: Tensor, products: Tensor, bias: Tensor, norm_eps: float, eps: float, iterations: int
) -> tuple[Tensor, Tensor]:
    """Mix `streams[rows, n, size]` with each other and with `result`, in place. Gives `collapse`, and its shares.

    A row's `n * (n + 2)` logits are the sum of its float32 `products[row]`, over the root mean square of its streams,
    plus `bias`. They set the shares, then how much of `result` each stream gets, and then how much each stream gives to
    each. Sinkhorn's iterations make that last matrix doubly stochastic.
    """
    rows, count, size = streams.shape
    if has_kernel(streams):
        out, shares = streams.new_empty((rows, size)), products.new_empty((rows, count))
        _native.mix_streams(streams, result, products, bias, norm_eps, eps, iterations, out, shares)
        return out, shares
    wide = streams.float()
    logits = products.sum(1) * (wide.square().mean((1, 2))[:, None] + norm_eps).rsqrt() + bias
    shares, gains = logits[:, :count].sigmoid() + eps, 2 * logits[:, count : 2 * count].sigmoid()
    gives = logits[:, 2 * count :].unflatten(1, (count, count)).softmax(2) + eps
    for turn in range(2 * iterations - 1):
        gives /= gives.sum(1 + turn % 2, keepdim=True).add_(eps)
    streams.copy_((gives.mT @ wide).addcmul_(gains[..., None], result[:, None]))
    return collapse(streams, shares), shares


def collapse(streams: Tensor, shares: Tensor) -> Tensor:
    """The sum of the streams, each times its float32 share."""
    return (shares[:, None] @ streams.float())[:, 0].to(streams.dtype)
