"""Stand-ins for the Hugging Face Hub, and real models that may not be served."""

import contextlib
import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

import huggingface_hub
import pytest
from huggingface_hub import errors

UNAVAILABLE = "model unavailable"


class Handler(BaseHTTPRequestHandler):
    """Serves `commits`, a folder for each hash, by name only. `faults` replaces a file's reply."""

    def do_HEAD(self):
        revision, _, name = self.path.partition("/resolve/")[2].partition("/")
        hub = self.server
        hub.asked.append(name or self.path)
        commit = hub.main if revision == "main" else revision
        fault = hub.faults.get(name, hub.faults.get("*"))
        if fault == "lost":  # known to the hub, and missing from its storage
            fault = (404,) if self.command == "GET" else None
        if fault == "hang up":
            return b""
        if fault:
            return self.answer(*fault)
        if commit not in hub.commits:
            return self.answer(404, "RevisionNotFound")
        if not (path := hub.commits[commit] / name).is_file():
            return self.answer(404, "EntryNotFound", commit)
        return self.answer(200, None, commit, path.read_bytes())

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def answer(self, status, code=None, commit=None, body=b""):
        headers = {"X-Error-Code": code, "X-Repo-Commit": commit}
        headers = {} if self.server.mirror and status != 200 else headers
        headers |= {"ETag": hashlib.sha1(body).hexdigest(), "Content-Length": str(len(body))}
        self.send_response(status)
        for name, value in headers.items():
            if value:
                self.send_header(name, value)
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(folder, cache, mirror):
    """A hub on loopback. A mirror's errors are bare, without the hub's headers."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.main, hub.commits = "a" * 40, {"a" * 40: folder}
        hub.asked, hub.faults, hub.mirror = [], {}, mirror
        url = f"http://127.0.0.1:{hub.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        places = {"ENDPOINT": url, "HUGGINGFACE_CO_URL_TEMPLATE": template}
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        with (
            mock.patch.multiple("huggingface_hub.constants", HF_HUB_CACHE=str(cache), **places),
            mock.patch("huggingface_hub.utils._http.time.sleep"),  # between the client's retries
        ):
            yield hub
        hub.shutdown()


def pretending(folder_of):
    """While this is entered, each hub id stands for the folder `folder_of(id)`."""
    return mock.patch("specjax.models.hub.snapshot", lambda name, *_: folder_of(name))


def require(*names, weights="model.safetensors"):
    """Skips the test if the hub refuses a model outright. Any other fault in loading fails it."""
    for name in names:
        try:
            for file in "config.json", weights:
                huggingface_hub.hf_hub_download(name, file)
        except (errors.EntryNotFoundError, errors.HfHubHTTPError):
            pytest.skip(f"{UNAVAILABLE}: {name}")
