"""A real `engine serve` on a free loopback port."""

import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import requests
from process_checks import descendants, kill_all

NAME = "org/model"
PATIENCE = 240
ENDLESS = {"max_tokens": 30_000, "extra_body": {"ignore_eos": True}}
"""With the tiny model, a request that is still running whenever a test looks."""


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return result


class Server:
    def __init__(self, model, *options, variables=None, launcher=(), key=None):
        self.key = key
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        inherited = {name: value for name, value in os.environ.items() if not name.endswith("_API_KEY")}
        command = [sys.executable, *launcher, "-m", "engine", "serve", model, "--port", 0, "--device", "cpu"]
        self.process = subprocess.Popen(
            [*map(str, command), "--served-model-name", NAME, "alias", *map(str, options)],
            env={**inherited, "OMP_NUM_THREADS": "1", **(variables or {})},
            stderr=self._log,
        )
        self.http = requests.Session()
        self.http.trust_env = False
        self.http.headers.update({"Authorization": f"Bearer {key}"} if key else {})

    def __enter__(self):
        try:
            wait_until(lambda: "Serving " in self.log or self.process.poll() is not None)
            assert self.process.poll() is None, self.log
        except BaseException:
            self.__exit__()
            raise
        self.url, self.port = re.search(r"Serving .* on (http://.*:(\d+))", self.log).groups()
        self.client = self.connect()
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            kill_all([*self.descendants(), self.process])
        self.process.wait()
        print(self.log[-5000:])
        self.http.close()
        self._log.close()

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def connect(self, prefix="/v1", *, asynchronous=False, **options):
        import openai

        options = {"api_key": self.key or "none", "max_retries": 0, "timeout": PATIENCE, **options}
        return (openai.AsyncOpenAI if asynchronous else openai.OpenAI)(base_url=self.url + prefix, **options)

    def complete(self, prompt="Hello", **options):
        return self.client.completions.create(**{"model": NAME, "prompt": prompt, "temperature": 0, **options})

    def chat(self, content="Hello", **options):
        messages = [{"role": "user", "content": content}]
        return self.client.chat.completions.create(**{"model": NAME, "messages": messages, "temperature": 0, **options})

    def get(self, path, **options):
        return self.http.get(self.url + path, timeout=PATIENCE, **options)

    def post(self, path, **options):
        return self.http.post(self.url + path, timeout=PATIENCE, **options)

    def send_raw(self, body, *, length=None, path="/v1/completions"):
        """A connection on which a request was sent, and nothing is read unless the test does so."""
        connection = socket.create_connection(("127.0.0.1", int(self.port)), PATIENCE)
        head = f"POST {path} HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {self.key}\r\n"
        connection.sendall(f"{head}Content-Length: {length or len(body)}\r\n\r\n{body}".encode())
        return connection

    def metrics(self):
        """Samples by name, without the project's prefix, and with a label's value after a colon."""
        from prometheus_client.parser import text_string_to_metric_families

        samples = (s for family in text_string_to_metric_families(self.get("/metrics").text) for s in family.samples)
        return {":".join([s.name.removeprefix("pinion_"), *s.labels.values()]): s.value for s in samples}

    def wait_for(self, **expected):
        wait_until(lambda: expected.items() <= self.metrics().items())

    def wait_until_idle(self):
        self.wait_for(sequences_open=0, sequences_running=0, sequences_waiting=0, kv_blocks_used=0)

    def ranks(self):
        """Its descendants, without the process that runs grammars."""
        return [each for each in self.descendants() if not any("grammar_program" in word for word in each.cmdline())]

    def descendants(self):
        return descendants(self.process.pid)
