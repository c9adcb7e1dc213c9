"""A stand-in for the Hub on loopback: just enough for the real client to push and download."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlparse

import yaml

TOKEN = "hf_test_token"
LARGE = (".safetensors", ".pt", ".pth")


def card_errors(card):
    """The real Hub's rule for the data set of a result."""
    metadata = yaml.safe_load(card.split("---\n")[1]) if card.startswith("---\n") else {}
    kinds = [result["dataset"]["type"] for model in metadata.get("model-index", []) for result in model["results"]]
    wrong = [kind for kind in kinds if not re.fullmatch(r"(?:[\w-]+/)?[\w.-]+", kind, re.ASCII)]
    return [{"message": f'dataset.type with value "{kind}" fails to match the required pattern'} for kind in wrong]


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.commits, self.large_files = {}, {}, {}
        # Commits to a repo called slow wait for this, which a request to /release sets.
        self.released = threading.Event()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def commit(self, repo, files, branch="main"):
        sha = hashlib.sha1(f"{repo}{len(self.commits)}".encode()).hexdigest()
        self.commits[sha] = files
        self.repos.setdefault(repo, {"private": False, "refs": {}})["refs"][branch] = sha
        return sha

    def sha(self, repo, revision):
        return self.repos[repo]["refs"].get(revision, revision)

    def files(self, repo, revision="main"):
        return self.commits[self.sha(repo, revision)]


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def reply(self, body, status=200, **headers):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(data), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def do_GET(self):
        hub, path = self.server, unquote(urlparse(self.path).path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        allowed = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        if self.command == "POST" and not allowed:
            return self.reply({"error": "Invalid credentials"}, 401)
        if path == "/api/validate-yaml":
            errors = card_errors(json.loads(body)["content"])
            return self.reply({"errors": errors}, 400 if errors else 200)
        if path == "/release":
            hub.released.set()
            return self.reply({})
        if path.endswith(".git/info/lfs/objects/batch"):
            asked = json.loads(body)["objects"]
            uploads = [one | {"actions": {"upload": {"href": f"{hub.url}/lfs/{one['oid']}"}}} for one in asked]
            return self.reply({"objects": uploads})
        if self.command == "PUT":
            hub.large_files[hashlib.sha256(body).hexdigest()] = body
            return self.reply({})
        if path == "/api/repos/create":
            asked = json.loads(body)
            repo = f"{asked.get('organization') or 'me'}/{asked['name']}"
            if repo not in hub.repos:
                hub.commit(repo, {})
                hub.repos[repo]["private"] = bool(asked.get("private") or asked.get("visibility") == "private")
            return self.reply({"url": f"{hub.url}/{repo}"})
        found = re.fullmatch(
            r"(?:/api/models|/api/datasets|/datasets)?/([^/]+/[^/]+)(?:/([^/]+)(?:/([^/]+))?(?:/(.*))?)?", path
        )
        if not found or found[1] not in hub.repos or (hub.repos[found[1]]["private"] and not allowed):
            return self.reply({"error": "Repository not found"}, 404, X_Error_Code="RepoNotFound")
        return self.serve_repo(found[1], found[2], found[3] or "main", found[4] or "", body)

    do_HEAD = do_PUT = do_POST = do_GET

    def serve_repo(self, repo, action, revision, name, body):
        hub = self.server
        if action == "branch":
            hub.repos[repo]["refs"].setdefault(revision, hub.sha(repo, "main"))
            return self.reply({})
        if (sha := hub.sha(repo, revision)) not in hub.commits:
            return self.reply({"error": "Revision not found"}, 404, X_Error_Code="RevisionNotFound")
        files = dict(hub.commits[sha])
        if action == "preupload":
            return self.reply(
                {
                    "files": [
                        {
                            "path": f["path"],
                            "uploadMode": "lfs" if f["path"].endswith(LARGE) else "regular",
                            "shouldIgnore": False,
                        }
                        for f in json.loads(body)["files"]
                    ]
                }
            )
        if action == "commit":
            # A repo called fail-STATUS, or fail-drop, goes wrong at the last moment.
            if failure := repo.partition("fail-")[2]:
                return None if failure == "drop" else self.reply({"error": "It went wrong"}, int(failure))
            if repo.endswith("/slow") and not hub.released.wait(60):
                return self.reply({"error": "Training waited for this push"}, 500)
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "lfsFile":
                    files[line["value"]["path"]] = hub.large_files[line["value"]["oid"]]
                elif line["key"] == "deletedFile":
                    del files[line["value"]["path"]]
            sha = hub.commit(repo, files, revision)
            return self.reply({"commitOid": sha, "commitUrl": f"{hub.url}/{repo}/commit/{sha}"})
        if action in ("tree", "paths-info"):
            asked = parse_qs(body.decode()).get("paths", files)
            return self.reply(
                [
                    {"type": "file", "path": path, "size": len(data), "oid": "0"}
                    for path, data in files.items()
                    if path.startswith(name) and path in asked
                ]
            )
        if action != "resolve":
            return self.reply({"id": repo, "sha": sha, "siblings": [{"rfilename": path} for path in files]})
        if name not in files:
            return self.reply(b"", 404, X_Error_Code="EntryNotFound", X_Repo_Commit=sha)
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self.reply(files[name][int(span[1]) : int(span[2]) + 1], 206)
        return self.reply(files[name], ETag=f'"{hashlib.sha1(files[name]).hexdigest()}"', X_Repo_Commit=sha)
