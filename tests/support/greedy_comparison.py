"""Compares greedy runs in a way that rounding cannot fail, even where two tokens are all but tied."""

from dataclasses import dataclass

# In nats. Float32 sums taken in another order differ by far less, and a misplaced shard by far more.
TOLERANCE = 2e-3


@dataclass(frozen=True)
class Completion:
    """`logprobs` maps a position in `token_ids` to the log-probabilities reported for it, by token."""

    prompt_length: int
    token_ids: tuple[int, ...]
    logprobs: dict[int, dict[int, float]]

    @property
    def generated_positions(self):
        return range(self.prompt_length, len(self.token_ids))


def _where(completion, position):
    return f"position {position} (prompt of {completion.prompt_length})"


def _difference(ours, theirs, what):
    difference = abs(ours - theirs)
    # Written so that NaN fails.
    if not difference <= TOLERANCE:
        raise AssertionError(f"{what} has log-probability {ours:.5f}, expected {theirs:.5f}")
    return difference


def check_against_oracle(completion, oracle):
    """Check every position, and return the largest difference.

    Row i of `oracle` holds the log-probabilities of the token that follows `token_ids[: i + 1]`. It is fed the
    completion's own tokens, so the positions after a tie that fell the other way are still checked.
    """
    differences = [
        _difference(logprob, float(oracle[position - 1][token]), f"token {token} at {_where(completion, position)}")
        for position, logprobs in completion.logprobs.items()
        for token, logprob in logprobs.items()
    ]
    for position in completion.generated_positions:
        row, token = oracle[position - 1], completion.token_ids[position]
        what = f"token {token} at {_where(completion, position)} is not the greedy one: it"
        _difference(float(row[token]), float(row.max()), what)
    return max(differences)


def check_same(completion, expected):
    """Check two runs of one prompt. They may part only at a tie, after which they cannot be compared."""
    for position, theirs in sorted(expected.logprobs.items()):
        ours, where = completion.logprobs[position], _where(completion, position)
        our_token, their_token = completion.token_ids[position], expected.token_ids[position]
        for token in ours.keys() & theirs.keys():
            _difference(ours[token], theirs[token], f"token {token} at {where}")
        if our_token != their_token:
            what = f"token {our_token} at {where} was chosen over {their_token} without a tie: it"
            _difference(theirs.get(our_token, float("-inf")), theirs[their_token], what)
            return
