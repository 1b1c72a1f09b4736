"""The kernels of Gated DeltaNet, against their definitions in float64."""

from itertools import accumulate, pairwise

import pytest
import torch
import torch.nn.functional as F

from engine.native.recurrent import TAPS, Decay, Sequences, causal_convolution, delta_rule

# Rows, source and target: in place, two forks of one state, a fresh start that spans many runs of rows, and padding.
STEP = [(1, 0, 0), (2, 1, 2), (1, 1, 3), (17, 4, 4), (530, -1, 5), (1, -1, -1)]
SLOTS, ROWS = 6, sum(rows for rows, _, _ in STEP)
TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}


def sequences(device, step=STEP):
    counts, *moves = zip(*step, strict=True)
    starts, moves = (torch.tensor(each, dtype=torch.int32, device=device) for each in ([0, *accumulate(counts)], moves))
    return Sequences(starts, moves, max(counts))


def each_sequence(states):
    """Its rows, the state that it starts from, and its target."""
    bounds = pairwise([0, *accumulate(rows for rows, _, _ in STEP)])
    for (_, source, target), span in zip(STEP[:-1], bounds, strict=False):
        yield slice(*span), (states[source] if source >= 0 else torch.zeros_like(states[0])).double(), target


def stale_states(*shape):
    states = torch.randn(SLOTS, *shape)
    states[[2, 3, 5]] = torch.nan
    return states


def assert_near(got, expected, dtype=torch.float32):
    torch.testing.assert_close(got.cpu().double(), expected.double(), rtol=TOLERANCES[dtype], atol=TOLERANCES[dtype])


def test_the_convolution_goes_on_from_each_state(device, dtype):
    wide, weight, before = torch.randn(ROWS, 303).to(dtype), torch.randn(TAPS, 300), stale_states(TAPS - 1, 300)
    states = before.to(device, copy=True)
    out = causal_convolution(wide.to(device)[:, 3:], weight.to(device), states, sequences(device))
    for rows, past, target in each_sequence(before):
        inputs = torch.cat([past, wide[rows, 3:].double()])
        assert_near(out[rows], F.silu((inputs.unfold(0, TAPS, 1) * weight.T).sum(2)), dtype)
        assert_near(states[target], inputs[1 - TAPS :])
    assert_near(states[1], before[1])


@pytest.mark.parametrize(("key_size", "size"), [(128, 128), (20, 37)])
def test_the_delta_rule_goes_on_from_each_state(device, dtype, key_size, size):
    heads, key_heads = 4, 2
    sizes = [key_heads * key_size] * 2 + [heads * size]
    qkv, gates = torch.randn(ROWS, sum(sizes)).to(dtype), torch.randn(ROWS, 2 * heads).to(dtype)
    decay, before = Decay(torch.rand(heads) / 8, torch.tensor([-2.0, 0, 1, 30])), stale_states(heads, key_size, size)
    states, out = before.to(device, copy=True), torch.zeros(ROWS, heads, size, dtype=dtype, device=device)
    on_device = Decay(*(each.to(device) for each in decay))
    delta_rule(qkv.to(device), *gates.to(device).chunk(2, 1), on_device, states, sequences(device), out)

    q, k, v = qkv.double().split(sizes, 1)
    q, k = (F.normalize(each.view(ROWS, key_heads, 1, -1), dim=3).repeat_interleave(2, 1) for each in (q, k))
    strengths, decays = gates.double()[..., None, None].chunk(2, 1)
    decays = (-decay.rates[:, None, None] * F.softplus(decays + decay.bias[:, None, None])).exp()
    expected = torch.zeros(ROWS, heads, 1, size, dtype=torch.float64)
    for rows, state, target in each_sequence(before):
        for row in range(rows.start, rows.stop):
            state *= decays[row]
            state += k[row].mT * (v[row].view(heads, 1, -1) - k[row] @ state) * strengths[row].sigmoid()
            expected[row] = q[row] @ state * key_size**-0.5
        assert_near(states[target], state)
    assert_near(out, expected[:, :, 0], dtype)
    assert_near(states[1], before[1])


def test_a_slot_outside_the_states_is_refused():
    with pytest.raises(RuntimeError, match="outside the 2 slots"):
        causal_convolution(
            torch.ones(1, 8), torch.ones(TAPS, 8), torch.ones(2, TAPS - 1, 8), sequences("cpu", [(1, 0, 2)])
        )
