"""What the docs let a program use of whichever `engine` and `build_tools` are importable. Run it to get JSON."""

import argparse
import contextlib
import inspect
import io
import json
import re

# They change no reply, and a body takes any such field without naming it.
_IGNORED_FIELDS = {"safety_identifier", "prompt_cache_key"}


def surface():
    """A set of facts. A release keeps a program working if it keeps every one of them."""
    import engine
    from build_tools.__main__ import main
    from engine import cli, config, errors
    from engine.server import routes

    facts = set()
    documented = {f"engine.{name}": getattr(engine, name) for name in engine.__all__}
    documented["engine.config.EngineConfig"] = config.EngineConfig
    for name, value in {**documented, **_defined_in(errors)}.items():
        facts.update(_python(name, value))
    for name, body in vars(routes).items():
        if name.endswith("Body") and name != "Body":
            facts.update(f"{name} takes {field}" for field in body.model_fields.keys() - _IGNORED_FIELDS)
    for verb in re.findall(r"(?m)^    (\w+)", _help(main)):
        for flags in re.findall(r"(?m)^  (-.*?)(?:  |$)", _help(main, verb)):
            facts.update(f"nox -s {verb} takes {word}" for word in re.findall(r"(?<!\S)-[\w-]+", flags))
            choices = re.findall(r"(?<=[{,])[\w.]+(?=[,}])", flags)
            facts.update(f"nox -s {verb} takes {flags.split()[0]} {choice}" for choice in choices)
    for name, module in cli._COMMANDS.items():
        facts.update(_options(f"engine {name}", module))
    return facts


def _help(main, *words):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        main([*words, "--help"])
    return text.getvalue()


def _defined_in(module):
    own = {name: each for name, each in vars(module).items() if getattr(each, "__module__", "") == module.__name__}
    return {f"{module.__name__}.{name}": each for name, each in own.items() if not name.startswith("_")}


def _python(name, value):
    yield name
    if inspect.isclass(value):
        yield from (f"{name} is a {base.__name__}" for base in value.__mro__ if issubclass(base, Exception))
        for member, each in inspect.getmembers(value):
            if member == "__init__" or not member.startswith("_"):
                yield from _python(f"{name}.{member}", each) if inspect.isfunction(each) else [f"{name}.{member}"]
    elif inspect.isfunction(value):
        for place, each in enumerate(inspect.signature(value).parameters.values()):
            yield f"{name} takes {each.name}" + ("" if each.kind >= each.KEYWORD_ONLY else f" in place {place}")
            if each.default is not each.empty:
                yield f"{name} has {each.name}={each.default!r}"


def _options(command, module):
    module.add_arguments(parser := argparse.ArgumentParser())
    for action in parser._actions:
        for flag in action.option_strings or ["a word"]:
            yield f"{command} takes {flag}"
            yield from (f"{command} takes {flag} {choice}" for choice in action.choices or ())


if __name__ == "__main__":
    print(json.dumps(sorted(surface())))
