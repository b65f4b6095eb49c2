"""A REST catalog of one table, in which botocore checks and makes the signatures."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from typing import Any
from urllib.parse import parse_qsl, quote, urlsplit

from botocore.auth import S3SigV4Auth, SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

# As S3 Tables has it: an ARN, escaped.
WAREHOUSE = "arn:aws:s3tables:eu-north-1:123456789012:bucket/a b"
PREFIX = quote(WAREHOUSE, safe="")
TABLE = f"/v1/{PREFIX}/namespaces/shop/tables/orders"


@dataclass
class Gateway:
    keys: Credentials
    region: str
    table: dict[str, Any]
    # The service that requests must be signed for, if they must.
    service: str | None = None
    uri: str = ""
    requests: list[tuple[str, dict[str, str], Any]] = field(default_factory=list)

    def is_signed(self, method: str, target: str, headers: dict[str, str], body: bytes) -> bool:
        _, _, rest = headers.get("authorization", "").partition("SignedHeaders=")
        names, _, signature = rest.partition(", Signature=")
        if not signature:
            return False
        url = urlsplit(target)
        signed = {name: headers[name] for name in names.split(";")}
        request = AWSRequest(method, self.uri + url.path, signed, body, dict(parse_qsl(url.query)))
        request.context["timestamp"] = headers["x-amz-date"]
        auth = SigV4Auth(self.keys, self.service, self.region)
        return bool(auth.signature(auth.string_to_sign(request, auth.canonical_request(request)), request) == signature)

    def answer(self, method: str, target: str, headers: dict[str, str], body: bytes) -> tuple[int, Any]:
        path = urlsplit(target).path
        sent = json.loads(body) if path.endswith("/sign") else None
        self.requests.append((path, headers, sent))
        if self.service and not self.is_signed(method, target, headers, body):
            return 403, {"message": "The signature does not match"}
        if sent:
            request = AWSRequest(sent["method"], sent["uri"], {k: ",".join(v) for k, v in sent["headers"].items()})
            S3SigV4Auth(self.keys, "s3", sent["region"]).add_auth(request)
            return 200, {"uri": request.url, "headers": {name: [value] for name, value in request.headers.items()}}
        answers = {
            "/v1/config": {"overrides": {"prefix": PREFIX}},
            "/v1/oauth/tokens": {"access_token": "issued", "token_type": "bearer"},
            TABLE: self.table,
        }
        return (200, answers[path]) if path in answers else (404, {})


@contextmanager
def serving(gateway: Gateway) -> Iterator[Gateway]:
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            headers = {name.lower(): value for name, value in self.headers.items()}
            status, answer = gateway.answer(self.command, self.path, headers, body)
            self.send_response(status)
            self.send_header("Cache-Control", "private")
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

        do_POST = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        gateway.uri = f"http://127.0.0.1:{http.server_port}"
        Thread(target=http.serve_forever).start()
        try:
            yield gateway
        finally:
            http.shutdown()
