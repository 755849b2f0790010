"""Real HTTP on loopback, for the judge's and the downloads' clients to talk to."""

import hashlib
import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qs, unquote


@contextmanager
def serving(respond):
    """`respond` takes a request, and gives a status, a body and perhaps headers."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            is_json = "json" in self.headers.get("Content-Type", "")
            content = {"json": json.loads(body)} if body and is_json else {"form": parse_qs(body.decode())}
            request = SimpleNamespace(path=self.path, headers=self.headers, **content)
            requests.append(request)
            status, content, *headers = respond(request)
            content = content if isinstance(content, bytes) else json.dumps(content).encode()
            with suppress(ConnectionError):  # the client has timed out
                self.send_response(status)
                usual = {"Content-Type": "application/json", "Content-Length": len(content)}
                for name, value in (usual | dict(*headers)).items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(b"" if self.command == "HEAD" else content)

        do_GET = do_HEAD = do_POST = answer

        def log_message(self, *_):
            pass

    with type("Server", (ThreadingHTTPServer,), {"request_queue_size": 64})(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield SimpleNamespace(url=f"http://127.0.0.1:{server.server_port}", requests=requests)
        finally:
            server.shutdown()


def completion(text, model="replay"):
    return 200, {"model": model, "choices": [{"index": 0, "message": {"role": "assistant", "content": text}}]}


def asked(request):
    return request.json["messages"][-1]["content"]


def hub_of(repo, files, commit="c" * 40):
    """The part of the hub's API that downloads a data set."""
    tree = [{"type": "directory", "path": name, "oid": commit} for name in {n.rpartition("/")[0] for n in files} - {""}]
    tree += [
        {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
        for name, data in files.items()
    ]

    def respond(request):
        path = unquote(request.path.partition("?")[0])
        name = path.removeprefix(f"/datasets/{repo}/resolve/{commit}/")
        if name in files:
            return 200, files[name], {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(files[name]).hexdigest()}"'}
        if name != path:
            return 404, {"error": "not found"}, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}
        if path.startswith(f"/api/datasets/{repo}/tree/"):
            folder, deep = path.partition(commit)[2].strip("/"), "recursive=true" in request.path.lower()
            inside = [item for item in tree if item["path"].startswith(f"{folder}/".lstrip("/"))]
            return 200, [item for item in inside if deep or item["path"].rpartition("/")[0] == folder]
        if path.startswith(f"/api/datasets/{repo}/paths-info/"):
            return 200, [item for item in tree if item["path"] in request.form["paths"]]
        if path.startswith(f"/api/datasets/{repo}"):
            return 200, {"id": repo, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        return 404, {"error": "not found"}, {"X-Error-Code": "RepoNotFound"}

    return respond


RATE_LIMIT = 429, {"error": {"message": "slow down"}}, {"retry-after-ms": 1}
GARBAGE = [(200, b"<html>Bad gateway</html>"), (200, {"choices": []}), completion(None), completion(" "), (200, [1])]
