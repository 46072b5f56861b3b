"""As much of Cloud Storage's JSON API as gcsfs and TensorStore use, in memory."""

import base64
import hashlib
import itertools
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

BUCKET = "bucket"


class FakeStorage(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"127.0.0.1:{self.server_port}"
        self.objects, self.uploads = {}, {}  # name -> (content, generation); id -> (name, content)
        self.numbers, self.lock = itertools.count(1), threading.Lock()
        self.is_read_only = False  # as for a VM with the default scopes

    def handle_error(self, request, client_address):
        """Killed clients drop their connections."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def _serve(self):
        url = urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.lock:
            status, content, *headers = self._answer(url.path, dict(parse_qsl(url.query)), body)
        if status >= 400:
            content = {"error": {"code": status, "message": "refused"}}
        kind = "application/octet-stream" if isinstance(content, bytes) else "application/json"
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for header in (("Content-Type", kind), ("Content-Length", len(content)), *headers):
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_DELETE = _serve

    def _answer(self, path, query, body):
        match = re.fullmatch(rf"(/upload|/download)?/storage/v1/b/{BUCKET}(/o)?/?(.*)", path)
        if not match:
            return 404, None
        if self.server.is_read_only and self.command != "GET":
            return 403, None
        if match[1] == "/upload":
            return self._upload(query, body)
        if not match[2]:
            return 200, {"kind": "storage#bucket", "name": BUCKET}
        if not (name := unquote(match[3])):
            return self._list(query.get("prefix", ""), query.get("delimiter"))
        if name not in self.server.objects:
            return 404, None
        content, generation = self.server.objects[name]
        if not self._is_wanted(name, query):
            return 412, None
        if query.get("ifGenerationNotMatch") == str(generation):
            return 304, b""
        if self.command == "DELETE":
            del self.server.objects[name]
            return 204, b""
        if query.get("alt") != "media":
            return 200, self._facts(name)
        version = "x-goog-generation", generation
        if not (span := re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))):
            return 200, content, version
        start = int(span[1]) if span[1] else max(0, len(content) - int(span[2]))
        part = content[start : int(span[2]) + 1 if span[1] and span[2] else None]
        extent = f"bytes {start}-{start + len(part) - 1}/{len(content)}"
        return (206, part, version, ("Content-Range", extent)) if part else (416, None)

    def _is_wanted(self, name, query):
        generation = str(self.server.objects.get(name, (b"", 0))[1])
        return query.get("ifGenerationMatch", generation) == generation

    def _facts(self, name):
        content, generation = self.server.objects[name]
        digest = base64.b64encode(hashlib.md5(content).digest()).decode()
        facts = {"kind": "storage#object", "bucket": BUCKET, "name": name, "md5Hash": digest}
        facts |= dict.fromkeys(("updated", "timeCreated"), "2026-01-01T00:00:00.000Z")
        return facts | {"size": str(len(content)), "generation": str(generation)}

    def _list(self, prefix, delimiter):
        rests = sorted(n[len(prefix) :] for n in self.server.objects if n.startswith(prefix))
        deeper = {rest for rest in rests if delimiter and delimiter in rest}
        return 200, {
            "items": [self._facts(prefix + rest) for rest in rests if rest not in deeper],
            "prefixes": sorted({prefix + r.partition(delimiter)[0] + delimiter for r in deeper}),
        }

    def _upload(self, query, body):
        name, uploads = query.get("name"), self.server.uploads
        if number := query.get("upload_id"):
            name, body = uploads[number] = uploads[number][0], uploads[number][1] + body
            if self.headers.get("Content-Range", "").endswith("*"):
                return 308, b"", ("Range", f"bytes=0-{len(body) - 1}")
        elif query["uploadType"] == "resumable":
            number = str(next(self.server.numbers))
            uploads[number] = name or json.loads(body)["name"], b""
            url = f"http://{self.server.address}/upload/storage/v1/b/{BUCKET}/o?upload_id={number}"
            return 200, b"", ("Location", url)
        elif query["uploadType"] == "multipart":
            boundary = self.headers["Content-Type"].partition("boundary=")[2].strip('"').encode()
            parts = re.split(rb"(?:^|\r?\n)--" + re.escape(boundary), body)[1:3]
            facts, body = (re.split(rb"\r\n\r\n|\n\n", part, maxsplit=1)[1] for part in parts)
            name = json.loads(facts)["name"]
        if not self._is_wanted(name, query):
            return 412, None
        self.server.objects[name] = body, next(self.server.numbers)
        return 200, self._facts(name)
