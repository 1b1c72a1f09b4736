"""Bounds on the products of a request's fields, each of which may be modest by itself."""

from collections import Counter
from collections.abc import Sequence

from engine.common.sampling_params import SamplingParams
from engine.errors import ContextLengthError, RequestError
from engine.loop.request import Request
from engine.text.tokenizer import Tokenizer

MAX_SCORES = 2**20
MAX_STREAMED_SCORES = 2**22
MAX_PROMPT_TOKENS = 2**24
MAX_SPELLED_CHARACTERS = 2**24
MAX_ENTRIES_A_STEP = 2**16


def check_choices(params: SamplingParams, prompts: int, most: int) -> None:
    if (choices := prompts * params.n) > most:
        message = f"The request asks for {choices} choices (prompts times n), and the limit is {most}. Split it."
        raise RequestError(message, "n" if params.n > 1 else "prompt")
    # The host goes through these for each choice in every step, while all other requests wait.
    sizes = {name: len(getattr(params, name) or ()) for name in ("logit_bias", "stop_token_ids", "allowed_token_ids")}
    sizes |= {"stop": len(params.stop or ()), "bad_words": sum(map(len, params.bad_words or ()))}
    if (entries := choices * sum(sizes.values())) > MAX_ENTRIES_A_STEP:
        raise RequestError(
            f"Over all choices, logit_bias, stop, stop_token_ids, allowed_token_ids and the characters of bad_words "
            f"come to {entries} entries, and the limit is {MAX_ENTRIES_A_STEP}. Send fewer, or ask for fewer choices.",
            max(sizes, key=sizes.__getitem__),
        )


def check_room(prompt: int, asked: int, context: int) -> None:
    """The engine would cut the output short at the end of the context, where OpenAI refuses."""
    if prompt + asked > context:
        message = f"The model's maximum context length is {context} tokens, and the prompt has {prompt}. Shorten it"
        raise ContextLengthError(f"{message}, or ask for at most {context - prompt} tokens.", "max_tokens")


def check_prompt_tokens(count: int) -> None:
    """Each choice has its own copy of its prompt."""
    if count > MAX_PROMPT_TOKENS:
        message = f"The prompts' tokens times n come to over {MAX_PROMPT_TOKENS}. Split the request."
        raise RequestError(message, "prompt")


def check_spelling(tokenizer: Tokenizer, tokens: Counter[int], parameter: str, times: int = 1) -> None:
    """Before they are decoded. One token can spell hundreds of characters."""
    size = times * sum(count * len(tokenizer.piece(token)) for token, count in tokens.items())
    if size > MAX_SPELLED_CHARACTERS:
        message = f"The reply would spell {size} characters, and the limit is {MAX_SPELLED_CHARACTERS}. Send less."
        raise RequestError(message, parameter)


def bound_scores(requests: Sequence[Request], *, streamed: bool, asked: bool) -> None:
    """Shorten the outputs to keep their log-probabilities within the limit, unless the client `asked` for a length."""
    params, limit = requests[0].params, MAX_STREAMED_SCORES if streamed else MAX_SCORES
    of_prompt, of_output = (
        0 if top is None else params.n * (top + 1) for top in (params.prompt_logprobs, params.logprobs)
    )
    scores = of_prompt * sum(len(request.prompt_token_ids) for request in requests)
    sequences = [request.completions[0].sequence for request in requests]
    if (most := scores + of_output * sum(each.max_length - each.prompt_length for each in sequences)) <= limit:
        return
    fitting = of_output and (limit - scores) // (of_output * len(requests))
    if asked or fitting < max(1, params.min_tokens):
        raise RequestError(
            f"The reply could hold {most} log-probabilities, and the limit is {limit}. "
            "Lower n, max_tokens or the number of alternatives, or send fewer prompts.",
            "logprobs" if params.prompt_logprobs is None else "prompt_logprobs",
        )
    for request in requests:
        request.shorten(fitting)
