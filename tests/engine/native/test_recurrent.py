"""The kernels of Gated DeltaNet, against their definitions in float64."""

from itertools import accumulate, pairwise

import pytest
import torch
import torch.nn.functional as F

from engine.native.recurrent import TAPS, DeltaWeights, Projected, Sequences, causal_convolution, delta_rule

# Rows, source and target: in place, forks of one state, a fresh start that spans many runs of rows, and padding.
STEP = [(1, 0, 0), (2, 1, 2), (1, 1, 3), (17, 4, 4), (64, 1, 6), (275, -1, 5), (9, -1, -1)]
HEADS, KEY_HEADS = 6, 2
SLOTS, ROWS = 7, sum(rows for rows, _, _ in STEP)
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
    states[[2, 3, 5, 6]] = torch.nan
    return states


def assert_near(got, expected, dtype=torch.float32):
    torch.testing.assert_close(got.cpu().double(), expected.double(), rtol=TOLERANCES[dtype], atol=TOLERANCES[dtype])


@pytest.mark.parametrize("margin", [3, 8])
def test_the_convolution_goes_on_from_each_state(device, dtype, margin):
    wide, weight = torch.randn(ROWS, margin + 296).to(dtype), torch.randn(TAPS, 296)
    before = stale_states(TAPS - 1, 296)
    states = before.to(device, copy=True)
    out = causal_convolution(wide.to(device)[:, margin:], weight.to(device), states, sequences(device))
    for rows, past, target in each_sequence(before):
        inputs = torch.cat([past, wide[rows, margin:].double()])
        assert_near(out[rows], F.silu((inputs.unfold(0, TAPS, 1) * weight.T).sum(2)), dtype)
        assert_near(states[target], inputs[1 - TAPS :])
    assert_near(states[1], before[1])


def delta_inputs(dtype, key_size, size):
    """Neighbouring keys are alike, as a convolution leaves them, so that a chunk's tokens correct each other."""
    qkv = torch.randn(ROWS, 2 * KEY_HEADS * key_size + HEADS * size)
    qkv += qkv.roll(1, 0) + torch.randn(qkv.shape[1])
    inputs = Projected(
        qkv.to(dtype), *torch.randn(ROWS, HEADS * (size + 2)).to(dtype).split([HEADS * size, HEADS, HEADS], 1)
    )
    return inputs, DeltaWeights(torch.rand(HEADS) / 8, torch.tensor([-4.0, -2, 0, 1, 30, 300]), torch.rand(size), 1e-6)


def run_delta_rule(device, inputs, weights, states, step, *, in_order):
    out = torch.zeros(inputs.gates.shape, dtype=inputs.qkv.dtype, device=device)
    weights = DeltaWeights(*(each.to(device) for each in weights[:3]), weights.eps)
    inputs = Projected(*(each.to(device) for each in inputs))
    delta_rule(inputs, weights, states, sequences(device, step), out, in_order=in_order)
    return out.cpu()


@pytest.mark.parametrize(("key_size", "size"), [(128, 128), (40, 72), (20, 37)])
def test_the_delta_rule_goes_on_from_each_state(device, dtype, key_size, size):
    (inputs, weights), before = delta_inputs(dtype, key_size, size), stale_states(HEADS, key_size, size)
    states = before.to(device, copy=True)
    out = run_delta_rule(device, inputs, weights, states, STEP, in_order=False)

    def assert_close(got, expected, tolerance):
        """For each head of each token, or each row of a state."""
        assert ((got.cpu() - expected).norm(dim=-1) <= tolerance * expected.norm(dim=-1).mean(0)).all()

    q, k, v = inputs.qkv.double().split([KEY_HEADS * key_size] * 2 + [HEADS * size], 1)
    q, k = (F.normalize(each.view(ROWS, KEY_HEADS, 1, -1), dim=3).repeat_interleave(3, 1) for each in (q, k))
    strengths = inputs.strengths.double().sigmoid()[..., None, None]
    decays = (-weights.rates * F.softplus(inputs.decays.double() + weights.decay_bias)).exp()[..., None, None]
    read = torch.zeros(ROWS, HEADS, size, dtype=torch.float64)
    for rows, state, target in each_sequence(before):
        for row in range(rows.start, rows.stop):
            state *= decays[row]
            state += k[row].mT * (v[row].view(HEADS, 1, -1) - k[row] @ state) * strengths[row]
            read[row] = (q[row] @ state)[:, 0] * key_size**-0.5
        tolerance = TOLERANCES[dtype if device == "cuda" else torch.float32]
        assert_close(states[target].flatten(1)[None], state.flatten(1)[None], tolerance)
    gates = F.silu(inputs.gates.double()).view_as(read)
    expected = F.rms_norm(read, [size], weights.norm_weight.double(), weights.eps) * gates
    assert_close(out.view_as(read), expected, 4 * TOLERANCES[dtype])
    assert_near(states[1], before[1])


def test_in_order_no_bit_depends_on_where_a_sequence_is_cut(device, dtype):
    inputs, weights = delta_inputs(dtype, 40, 72)
    results = []
    for cuts in ([0, 70], [0, 1, 20, 21, 70]):
        states, outs = torch.empty(1, HEADS, 40, 72, device=device), []
        for start, end in pairwise(cuts):
            part, step = Projected(*(each[start:end] for each in inputs)), [(end - start, 0 if start else -1, 0)]
            outs.append(run_delta_rule(device, part, weights, states, step, in_order=True))
        results.append((torch.cat(outs), states))
    assert all(map(torch.equal, *results))


def test_a_slot_outside_the_states_is_refused():
    with pytest.raises(RuntimeError, match="outside the 2 slots"):
        causal_convolution(
            torch.ones(1, 8), torch.ones(TAPS, 8), torch.ones(2, TAPS - 1, 8), sequences("cpu", [(1, 0, 2)])
        )
