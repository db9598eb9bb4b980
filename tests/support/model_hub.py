"""A stand-in for the Hugging Face Hub, and a way to run a script against it."""

import hashlib
import http.server
import os
import subprocess
import sys
import threading
from contextlib import contextmanager


class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.paths.append(self.path)
        name, _, rest = self.path.removeprefix("/owner/").partition("/resolve/")
        repo = self.server.folder / name
        path = repo / rest.partition("/")[2]
        data = path.read_bytes() if rest and path.is_file() else b""
        self.send_response(200 if data else 404)
        if not data and not self.server.is_mirror:
            self.send_header("x-error-code", "EntryNotFound" if repo.is_dir() else "RepoNotFound")
        self.send_header("x-repo-commit", "a" * 40)
        self.send_header("etag", f'"{hashlib.sha1(data).hexdigest()}"')
        self.send_header("content-length", str(len(data)))
        self.end_headers()
        return data

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *args):
        pass


@contextmanager
def serving(tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.paths = tmp_path / "hub", []
        server.is_mirror = False
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def run(hub, script, *names, **env):
    env |= {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HOME": str(hub.folder.with_name("home")),
        "PATH": os.environ["PATH"],
    }
    command = [sys.executable, "-c", script, *names]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result
