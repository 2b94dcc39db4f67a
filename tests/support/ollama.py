"""The real Ollama, found on PATH and served on loopback. Without it, a test is skipped visibly."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import time
import urllib.request

import pytest


class Ollama:
    def __init__(self, program, home):
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            self.address = f"127.0.0.1:{free.getsockname()[1]}"
        own = {"HOME": str(home), "USERPROFILE": str(home), "OLLAMA_MODELS": str(home / "models")}
        self.env = os.environ | own | {"OLLAMA_HOST": self.address, "OLLAMA_NO_CLOUD": "1"}
        self.program = program

    def run(self, *arguments):
        done = subprocess.run(
            [self.program, *map(str, arguments)],
            env=self.env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=600,
        )
        assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
        return done.stdout.decode()

    def ask(self, path, **request):
        """Greedy, on one thread, and otherwise as the Modelfile says."""
        options = {"temperature": 0, "num_thread": 1, **request.pop("options", {})}
        body = json.dumps({"stream": False, "options": options, **request}).encode()
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://{self.address}/api/{path}", body, timeout=600) as answer:
            return json.load(answer)


@contextlib.contextmanager
def serving(home):
    if (program := shutil.which("ollama")) is None:
        pytest.skip("Ollama is not installed: no ollama on PATH")
    ollama, log = Ollama(program, home), home / "log"
    with log.open("wb") as out:
        server = subprocess.Popen([program, "serve"], env=ollama.env, stdout=out, stderr=out)
    try:
        while b"Listening on" not in log.read_bytes():
            assert server.poll() is None, log.read_text(errors="replace")
            time.sleep(0.1)
        yield ollama
    finally:
        server.terminate()
        server.wait(timeout=60)
