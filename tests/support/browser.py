"""A real headless Chromium, driven over its debugging pipe, with no way to the network."""

import contextlib
import json
import os
import select
import shutil
import subprocess

import pytest

FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --remote-debugging-pipe --window-size=1400,1000"
)


class Browser:
    def __init__(self, process):
        self.process, self.buffer, self.count, self.events = process, b"", 0, []
        self.tab = {}
        target = self.call("Target.createTarget", url="about:blank")["targetId"]
        attached = self.call("Target.attachToTarget", targetId=target, flatten=True)
        self.tab = {"sessionId": attached["sessionId"]}
        for domain in ("Page", "Network", "Runtime"):
            self.call(f"{domain}.enable")

    def open(self, path):
        self.events.clear()
        self.call("Page.navigate", url=path.as_uri())
        while not self.heard("Page.loadEventFired"):
            self.events.append(self._receive())

    def heard(self, method):
        return [event["params"] for event in self.events if event.get("method") == method]

    def evaluate(self, expression):
        answer = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def mouse(self, kind, x, y, **more):
        self.call("Input.dispatchMouseEvent", type=kind, x=x, y=y, **more)

    def call(self, method, **params):
        self.count += 1
        message = {"id": self.count, "method": method, "params": params} | self.tab
        self.process.stdin.write(json.dumps(message).encode() + b"\0")
        while (answer := self._receive()).get("id") != self.count:
            self.events.append(answer)
        assert "error" not in answer, answer
        return answer["result"]

    def _receive(self):
        while b"\0" not in self.buffer:
            assert select.select([self.process.stdout], [], [], 120)[0], "Chromium is silent"
            data = self.process.stdout.read(1 << 16)
            assert data, "Chromium has quit"
            self.buffer += data
        message, _, self.buffer = self.buffer.partition(b"\0")
        return json.loads(message)


@contextlib.contextmanager
def chromium(profile):
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
    if program is None or os.name != "posix":
        pytest.skip("chromium is not on PATH")
    flags = [*FLAGS.split(), f"--user-data-dir={profile}", "--host-resolver-rules=MAP * ~NOTFOUND"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)  # it refuses to start as root otherwise
    # Chromium takes commands on descriptor 3 and answers on 4.
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", program, *flags]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as run:
        try:
            yield Browser(run)
        finally:
            run.stdin.close()  # which tells it to quit
            with contextlib.suppress(subprocess.TimeoutExpired):
                run.wait(20)
            run.kill()
