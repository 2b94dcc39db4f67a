"""A model hub on loopback, which serves folders and notes what was asked of it."""

import contextlib
import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from huggingface_hub import constants


class FakeHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.models = {}  # name → folder, or (status, error code)
        self.revisions = {}  # (name, revision) → folder
        self.requests = []
        self.downloads = []
        self.explains_404 = True  # the real hub does, and some mirrors do not


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self._answer()

    def do_GET(self):
        if body := self._answer():
            self.server.downloads.append(self.path.rpartition("/")[2])
            self.wfile.write(body)

    def _answer(self):
        self.server.requests.append(self.path)
        name, _, rest = self.path[1:].partition("/resolve/")
        model = self.server.models.get(name, (401, "RepoNotFound"))
        if isinstance(model, tuple):
            return self._send(model[0], {"X-Error-Code": model[1]})
        revision, _, file = rest.partition("/")
        known = {"main": model} | {r: f for (n, r), f in self.server.revisions.items() if n == name}
        commits = {hashlib.sha1(r.encode()).hexdigest(): r for r in known}
        revision = commits.get(revision, unquote(revision))
        if revision not in known:
            return self._send(404, {"X-Error-Code": "RevisionNotFound"})
        path = known[revision] / file
        commit = {"X-Repo-Commit": hashlib.sha1(revision.encode()).hexdigest()}
        if not path.is_file():
            reason = {"X-Error-Code": "EntryNotFound"} | commit
            return self._send(404, reason if self.server.explains_404 else {})
        body = path.read_bytes()
        return self._send(200, {"ETag": f'"{hashlib.sha256(body).hexdigest()}"'} | commit, body)

    def _send(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def log_message(self, *arguments):
        pass


def point_at(monkeypatch, port, cache):
    """Make huggingface_hub, in this process, use a port on loopback and a cache of its own."""
    endpoint = f"http://127.0.0.1:{port}"
    template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    for name, value in {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": template,
        "HF_HUB_CACHE": str(cache),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(constants, name, value)


@contextlib.contextmanager
def serving(monkeypatch, cache):
    with FakeHub() as hub:
        point_at(monkeypatch, hub.server_port, cache)
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
