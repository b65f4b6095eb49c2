"""Credentials that a REST catalog vends to a PyIceberg table, and those in `storage_options`."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import iceberg_changes as ic
from iceberg_changes._storage_options import properties
from pyiceberg.catalog.rest import RestCatalog
from support import COPY_ON_WRITE, FIXTURES, QuietHandler, labels, s3_server, serving

METADATA = f"metadata/v{(COPY_ON_WRITE / 'metadata/version-hint.text').read_text().strip()}.metadata.json"


@contextmanager
def rest_catalog(*configs: dict[str, str]) -> Iterator[RestCatalog]:
    """Gives its table with each of `configs` in turn, and signs for the key that `s3_server` takes."""
    upcoming = iter(configs)

    class Handler(QuietHandler):
        def do_GET(self) -> None:
            if self.path.startswith("/v1/config"):
                return self.answer({"defaults": {}, "overrides": {}})
            metadata = json.loads((COPY_ON_WRITE / METADATA).read_text())
            location = f"{metadata['location']}/{METADATA}"
            self.answer({"metadata": metadata, "metadata-location": location, "config": next(upcoming)})

        def do_POST(self) -> None:
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.answer({"uri": request["uri"], "headers": {"Authorization": ["Credential=test-key/"]}})

        def answer(self, body: dict[str, Any]) -> None:
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    with serving(Handler) as url:
        yield RestCatalog("prod", uri=url)


def test_a_tables_vended_keys_are_renewed_once_they_are_refused() -> None:
    with s3_server(FIXTURES) as valid, rest_catalog({**valid, "s3.access-key-id": "expired"}, valid) as catalog:
        feed = ic.changes(catalog.load_table("shop.orders"), retries=0)
        assert sorted(labels(feed)) == sorted(labels(ic.changes(COPY_ON_WRITE)))


def test_a_tables_catalog_signs_its_requests() -> None:
    with s3_server(FIXTURES) as valid:
        signed = {"s3.endpoint": valid["s3.endpoint"], "s3.region": "us-east-1", "s3.signer": "S3V4RestSigner"}
        with rest_catalog(signed, signed) as catalog:
            feed = ic.changes(catalog.load_table("shop.orders"), retries=0)
            assert sorted(labels(feed)) == sorted(labels(ic.changes(COPY_ON_WRITE)))


def test_a_token_beside_the_keys_of_s3_is_not_a_catalogs() -> None:
    assert properties({"token": "t"}) == {"token": "t"}
    assert properties({"aws_token": "t", "profile": "p"}) == {"s3.session-token": "t", "s3.profile-name": "p"}
    assert properties({"key": "k", "token": "t"}) == {"s3.access-key-id": "k", "s3.session-token": "t"}
