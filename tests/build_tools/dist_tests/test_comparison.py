"""The comparison of tests/distributed accepts rounding and ties, and nothing else."""

import numpy as np
import pytest
from greedy_comparison import TOLERANCE, Completion, check_against_oracle, check_same

ROUNDING = TOLERANCE / 10
# At position 1, tokens 0 and 1 are all but tied. At position 2, token 2 is far ahead.
ORACLE = np.array([[-1.0, -1.0 - ROUNDING, -3.0], [-4.0, -5.0, -0.1]])


def completion(*tokens, error=0.0, oracle=ORACLE):
    logprobs = {position: dict(enumerate(row + error)) for position, row in enumerate(oracle, 1)}
    return Completion(1, (0, *tokens), logprobs)


@pytest.mark.parametrize("accepted", [completion(0, 2, error=ROUNDING), completion(1, 2)])
def test_rounding_and_ties_pass(accepted):
    assert check_against_oracle(accepted, ORACLE) < TOLERANCE
    check_same(accepted, completion(0, 2))


@pytest.mark.parametrize(
    "wrong",
    [completion(0, 2, error=2 * TOLERANCE), completion(0, 2, error=np.nan), completion(2, 2), completion(0, 0)],
)
def test_a_wrong_value_or_token_fails(wrong):
    with pytest.raises(AssertionError, match="at position"):
        check_against_oracle(wrong, ORACLE)
    with pytest.raises(AssertionError, match="at position"):
        check_same(wrong, completion(0, 2))


def test_after_a_tie_only_the_oracle_still_judges():
    parted = completion(1, 2, oracle=ORACLE - [[0], [1]])
    check_same(parted, completion(0, 2))
    with pytest.raises(AssertionError, match="position 2"):
        check_against_oracle(parted, ORACLE)
