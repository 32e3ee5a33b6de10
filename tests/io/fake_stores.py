"""Small servers that speak enough of the GCS and S3 protocols for pyarrow. Each has one bucket, `runs`."""

import json
import pickle
import re
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

BUCKET = "runs"


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle_request(self):
        url = urlsplit(self.path)
        self.query = dict(parse_qsl(url.query, keep_blank_values=True))
        self.body = self.read_body()
        if url.path.startswith("/state/"):
            status, content, headers = 200, pickle.dumps(getattr(self.server, url.path.removeprefix("/state/"))), {}
        else:
            status, content, headers = self.answer(url.path)
        self.send_response(status)
        for name, value in ({"Content-Length": len(content)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def read_body(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(self.rfile.read(size))
            self.rfile.readline()
        self.rfile.readline()
        return b"".join(chunks)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = handle_request


class _GcsHandler(_Handler):
    """GCS's JSON API, for a role that covers objects and not the bucket's metadata."""

    def answer(self, path):
        if path.startswith("/session/"):
            return self.continue_upload(int(path.removeprefix("/session/")))
        bucket, objects, name = re.fullmatch(r".*/v1/b/([^/]+)(/o)?/?(.*)", path).groups()
        if bucket == "private":
            return _gcs_error(403, "The caller does not have storage.objects.list access to the bucket.")
        if bucket != BUCKET:
            return _gcs_error(404, "The specified bucket does not exist.")
        if not objects:
            return _gcs_error(403, "The caller does not have storage.buckets.get access to the bucket.")
        if self.command == "POST":
            return self.start_upload()
        if not name:
            return self.list_objects()
        return self.answer_for_object(unquote(name))

    def answer_for_object(self, name):
        if "unreadable" in name:
            return _gcs_error(403, "The caller does not have storage.objects.get access to the object.")
        content = self.server.objects.get(name)
        if content is None:
            return _gcs_error(404, f"No such object: {BUCKET}/{name}")
        if self.command == "DELETE":
            del self.server.objects[name]
            return 204, b"", {}
        if self.query.get("alt") != "media":
            return _json(self.describe(name, content))
        if "Range" not in self.headers:
            return 200, content, {}
        first, last = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"]).groups()
        if int(first) >= len(content):
            return _gcs_error(416, "The requested range cannot be satisfied.")
        part = content[int(first) : int(last or len(content)) + 1]
        return 206, part, {"Content-Range": f"bytes {first}-{int(first) + len(part) - 1}/{len(content)}"}

    def describe(self, name, content):
        created = "2026-01-01T00:00:00Z"
        return {"bucket": BUCKET, "name": name, "size": str(len(content)), "generation": "1", "timeCreated": created}

    def list_objects(self):
        prefix = self.query.get("prefix", "")
        items, prefixes = [], set()
        for name, content in sorted(self.server.objects.copy().items()):
            if not name.startswith(prefix):
                continue
            folder, slash, rest = name.removeprefix(prefix).partition("/")
            if slash and self.query.get("delimiter"):
                prefixes.add(f"{prefix}{folder}/")
                if rest or self.query.get("includeTrailingDelimiter") != "true":
                    continue
            items.append(self.describe(name, content))
        return _json({"items": items, "prefixes": sorted(prefixes)})

    def start_upload(self):
        with self.server.lock:
            self.server.uploads.append((self.query.get("name") or json.loads(self.body)["name"], bytearray()))
            session = len(self.server.uploads) - 1
        return 200, b"", {"Location": f"http://{self.headers['Host']}/session/{session}"}

    def continue_upload(self, session):
        name, content = self.server.uploads[session]
        content += self.body
        if not self.headers["Content-Range"].endswith("/*"):
            self.server.objects[name] = bytes(content)
            return _json(self.describe(name, content))
        if len(self.body) % (256 << 10):
            return _gcs_error(400, "Every chunk but the last must be a multiple of 256 KiB.")
        return 308, b"", {"Range": f"bytes=0-{len(content) - 1}"}


def _json(content, status=200):
    return status, json.dumps(content).encode(), {"Content-Type": "application/json"}


def _gcs_error(status, message):
    return _json({"error": {"code": status, "message": message}}, status)


class _S3Handler(_Handler):
    """S3, for a role that covers only the keys under `team/`. It takes uploads slowly, and keeps only their sizes."""

    def answer(self, path):
        bucket, _, key = unquote(path).removeprefix("/").partition("/")
        if bucket != BUCKET:
            return _s3_error(404, "NoSuchBucket")
        if not (key or self.query.get("prefix", "")).startswith("team/"):
            return _s3_error(403, "AccessDenied")
        if self.command == "PUT":
            self.take_part()
            return 200, b"", {"ETag": '"part"'}
        if "uploads" in self.query:
            return 200, b"<InitiateMultipartUploadResult><UploadId>1</UploadId></InitiateMultipartUploadResult>", {}
        if self.command == "POST":
            return 200, b"<CompleteMultipartUploadResult><Key>key</Key></CompleteMultipartUploadResult>", {}
        if not key:
            return 200, b"<ListBucketResult><KeyCount>0</KeyCount></ListBucketResult>", {}
        return _s3_error(404, "NoSuchKey")

    def take_part(self):
        server = self.server
        with server.lock:
            server.parts_under_way += 1
            server.most_parts_at_once = max(server.most_parts_at_once, server.parts_under_way)
        time.sleep(server.seconds_per_part)
        with server.lock:
            server.parts_under_way -= 1
            server.part_sizes.append(int(self.headers.get("x-amz-decoded-content-length", len(self.body))))


def _s3_error(status, code):
    return status, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode(), {}


class _Server(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, handler, seconds_per_part):
        super().__init__(("127.0.0.1", 0), handler)
        self.seconds_per_part = seconds_per_part
        self.lock = threading.Lock()
        self.objects = {}
        self.uploads = []
        self.part_sizes = []
        self.parts_under_way = 0
        self.most_parts_at_once = 0

    def handle_error(self, request, client_address):
        """Say nothing when a client drops a download that it no longer needs."""


@dataclass(frozen=True)
class FakeStore:
    """A running server, at the host and port `address`."""

    address: str

    def __getitem__(self, name):
        """Return an attribute of the `_Server`, such as "objects"."""
        with closing(HTTPConnection(self.address)) as connection:
            connection.request("GET", f"/state/{name}")
            return pickle.loads(connection.getresponse().read())


@contextmanager
def serve(scheme, seconds_per_part=0.0):
    """Run the server for "gs" or "s3". It needs its own process, since pyarrow holds the GIL for some requests."""
    command = [sys.executable, "-I", __file__, scheme, str(seconds_per_part)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield FakeStore(f"127.0.0.1:{int(process.stdout.readline())}")
        finally:
            process.kill()


if __name__ == "__main__":
    server = _Server({"gs": _GcsHandler, "s3": _S3Handler}[sys.argv[1]], float(sys.argv[2]))
    print(server.server_port, flush=True)
    server.serve_forever()
