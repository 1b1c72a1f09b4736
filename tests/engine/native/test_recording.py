import pytest
import torch

from engine.native import ops
from engine.native.recording import Recording


@pytest.mark.parametrize("inference", [True, False])
def test_a_replay_follows_new_inputs_through_native_and_torch_operators(inference):
    def function(x):
        normed = ops.rms_norm(x + 1, None, 1e-6)
        copied = normed.T.reshape(3, 8)
        copied[:, :2] = 5
        rounded = ops.gated_activation(copied.mul_(2), "silu").to(torch.bfloat16)
        return [ops.layer_norm(rounded.view(3, 2, 2), None, None, 1e-6), normed.max(dim=1).values]

    with torch.inference_mode(inference):
        x = torch.randn(3, 8)
        recording = Recording(lambda: function(x))
        torch.testing.assert_close(recording.outputs, function(x), rtol=0, atol=0)
        for _ in range(2):
            x.normal_()
            torch.testing.assert_close(recording.replay(), function(x), rtol=0, atol=0)


def test_a_replay_still_checks_indices():
    x, positions, table = torch.randn(1, 1, 8), torch.zeros(1, dtype=torch.int32), torch.randn(4, 8)
    recording = Recording(lambda: ops.rope(x, positions, table))
    positions[0] = 4
    with pytest.raises(RuntimeError, match="outside the 4 rows"):
        recording.replay()


def test_a_function_that_fails_leaves_nothing_recording():
    with pytest.raises(ZeroDivisionError):
        Recording(lambda: 1 / 0)
    with pytest.raises(RuntimeError, match="not recording"):
        torch.ops.pinion.stop_recording()
