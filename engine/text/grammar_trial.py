"""A program that translates one grammar for llguidance and compiles it on trial.

llguidance cannot be interrupted, and a long chain of references overflows its stack. Here that ends only this process.
It imports nothing of the engine, so that it starts in milliseconds.
"""

import json
import resource
import sys
import threading

CPU_SECONDS = 5
MEMORY_BYTES = 2 * 2**30
# Less than any thread of the engine has.
_STACK_BYTES = 2**20


def _compile() -> None:
    folder, kind, text = json.load(sys.stdin)
    sys.path.append(folder)
    import llguidance

    try:
        grammar = llguidance.grammar_from(kind, text)
        failed, messages = llguidance.LLMatcher.validate_grammar_with_warnings(grammar)
    except ValueError as error:
        failed, messages = True, [str(error)]
    json.dump({"error": messages[0]} if failed else {"grammar": grammar}, sys.stdout)


if __name__ == "__main__":
    limits = {resource.RLIMIT_CPU: CPU_SECONDS, resource.RLIMIT_AS: MEMORY_BYTES, resource.RLIMIT_CORE: 0}
    for limit, most in limits.items():
        if not 0 <= resource.getrlimit(limit)[1] <= most:
            resource.setrlimit(limit, (most, most))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_compile).start()
