"""A program that was written against the first release still works."""

import json
import os
import re
import subprocess
import sys

import pytest
import surface
from checkout import ROOT
from server_process import NAME

pytestmark = pytest.mark.slow


def first_cells(release, heading):
    """What the first column of that section's table quotes, in the release's page on serving."""
    section = (release.root / "docs/serving.md").read_text().split(f"## {heading}\n")[1].split("\n## ")[0]
    return re.findall("`(.+?)`", " ".join(re.findall(r"^\| (.+?) \|", section, re.MULTILINE)))


def test_its_arguments_flags_and_request_fields_remain(first_release):
    variables = {**os.environ, "PYTHONPATH": str(first_release.root)}
    then = set(json.loads(subprocess.check_output([sys.executable, surface.__file__], env=variables)))
    now = surface.surface()
    assert sorted(then - now) == []
    assert "engine.LLM.stream" in now - then


def test_its_variables_are_still_read(first_release):
    def named(*folders, pattern):
        texts = (path.read_text() for folder in folders for path in folder.rglob(pattern))
        return {name for text in texts for name in re.findall(r"\b(?:ENGINE|VLLM|CI|TEST)_[A-Z_]+", text)}

    documented = named(first_release.root / "docs", pattern="*.md")
    assert documented - named(ROOT / "engine", ROOT / "build_tools", pattern="*.py") == set()
    assert "ENGINE_NCCL_SO_PATH" in documented


def test_its_routes_answer_and_its_metrics_are_reported(first_release, tiny):
    routes = [cell.split()[-1].replace("NAME", NAME) for cell in first_cells(first_release, "Routes")]
    routes = [route for route in routes if "..." not in route] + [f"/openai{route}" for route in routes[:4]]
    bodies = {
        "/v1/completions": {"prompt": "a"},
        "/v1/chat/completions": {"messages": [{"role": "user", "content": "a"}]},
    }
    for route in routes:
        body = bodies.get(route.removeprefix("/openai"))
        answer = tiny.post(route, json={"model": NAME, "max_tokens": 2, **body}) if body else tiny.get(route)
        assert answer.status_code == 200, route
    reported = tiny.get("/metrics").text
    metrics = [cell.partition("{")[0] for cell in first_cells(first_release, "Metrics")]
    assert [name for name in metrics if f"# TYPE pinion_{name} " not in reported] == []
    assert (len(routes), len(metrics)) == (14, 15)
