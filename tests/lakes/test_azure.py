"""Azurite, Microsoft's emulator of Blob Storage."""

import base64
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import pytest
from azure.storage.blob import ContainerClient, generate_container_sas
from harness import TOOLS, Home, free_port, server, write_orders
from pyiceberg.catalog import load_catalog

ACCOUNT = "tests"
KEY = base64.b64encode(b"dummy key").decode()


@dataclass
class Azure:
    endpoint: str
    properties: dict[str, str]
    location: str


@pytest.fixture(scope="module")
def azure(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Azure]:
    port, folder = free_port(), tmp_path_factory.mktemp("azure")
    azurite = ["env", f"AZURITE_ACCOUNTS={ACCOUNT}:{KEY}", TOOLS / "node/node_modules/.bin/azurite-blob"]
    flags = ["--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck"]
    with server([*azurite, *flags, "--blobHost", "127.0.0.1", "--blobPort", port], port, folder):
        endpoint = f"http://127.0.0.1:{port}/{ACCOUNT}"
        ContainerClient(endpoint, "lake", {"account_name": ACCOUNT, "account_key": KEY}).create_container()
        properties = {
            "uri": f"sqlite:///{folder}/catalog.db",
            "warehouse": "abfs://lake/warehouse",
            "py-io-impl": "pyiceberg.io.pyarrow.PyArrowFileIO",
            "adls.account-name": ACCOUNT,
            "adls.account-key": KEY,
        }
        for service in ("blob", "dfs"):
            properties[f"adls.{service}-storage-authority"] = f"127.0.0.1:{port}"
            properties[f"adls.{service}-storage-scheme"] = "http"
        yield Azure(endpoint, properties, write_orders(load_catalog("lake", **properties)).location())


def test_an_account_key_by_the_properties_that_wrote_the_table(home: Home, azure: Azure) -> None:
    home.configure(azure.properties)
    home.reads_orders("lake.shop.orders")
    home.fails("denied", "log", "lake.shop.orders", "--property=adls.account-key=d3Jvbmc=")


def test_a_folder_is_listed_with_a_connection_string(home: Home, azure: Azure) -> None:
    connection = f"AccountName={ACCOUNT};AccountKey={KEY};BlobEndpoint={azure.endpoint}"
    home.reads_orders(azure.location, "--guess-version", f"--property=adls.connection-string={connection}")


def test_a_sas_token_for_the_account_in_the_url(home: Home, azure: Azure) -> None:
    expiry = datetime.now(UTC) + timedelta(hours=1)
    token = generate_container_sas(ACCOUNT, "lake", KEY, permission="rl", expiry=expiry)
    host = f"{ACCOUNT}.dfs.core.windows.net"
    home.configure({**azure.properties, "adls.account-key": "", f"adls.sas-token.{host}": token})
    home.reads_orders(azure.location.replace("abfs://lake", f"abfss://lake@{host}"), "--guess-version", "--catalog=lake")
