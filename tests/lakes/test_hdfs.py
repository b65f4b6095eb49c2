"""Hadoop's own name node and data node."""

from collections.abc import Iterator
from dataclasses import dataclass

import pytest
from harness import Home, free_port, java, server, write_orders
from pyiceberg.catalog import load_catalog
from webhdfs import web_hdfs

PATH = "/warehouse/shop/orders"


@dataclass
class Hdfs:
    port: int
    http_port: int
    catalog_uri: str


@pytest.fixture(scope="module")
def hdfs(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Hdfs]:
    port, http_port, ready, folder = free_port(), free_port(), free_port(), tmp_path_factory.mktemp("hdfs")
    with server(java("hdfs", "LoopbackHdfs", port, http_port, ready, folder / "data"), ready, folder):
        uri = f"sqlite:///{folder}/catalog.db"
        files = {"py-io-impl": "webhdfs.WebHdfsFileIO", "webhdfs.port": str(http_port)}
        catalog = load_catalog("lake", uri=uri, warehouse=f"hdfs://127.0.0.1:{port}/warehouse", **files)
        # WebHDFS would decode the escapes in other names.
        write_orders(catalog, ("SE", "NO"))
        yield Hdfs(port, http_port, uri)


def test_a_catalogs_table_and_its_folder(home: Home, hdfs: Hdfs) -> None:
    home.configure({"uri": hdfs.catalog_uri})
    home.reads_orders("lake.shop.orders")
    home.reads_orders(f"hdfs://127.0.0.1:{hdfs.port}{PATH}", "--guess-version")
    home.fails("there is no Iceberg table", "log", f"hdfs://127.0.0.1:{hdfs.port}/nothing")


def test_a_location_without_a_host_takes_it_from_the_properties(home: Home, hdfs: Hdfs) -> None:
    address = ["--property=hdfs.host=127.0.0.1", f"--property=hdfs.port={hdfs.port}"]
    home.reads_orders(f"hdfs://{PATH}", "--guess-version", *address)


def test_a_nameservice_is_in_hadoops_configuration(home: Home, hdfs: Hdfs) -> None:
    settings = {
        "fs.defaultFS": "hdfs://prod",
        "dfs.ha.namenodes.prod": "one",
        "dfs.namenode.rpc-address.prod.one": f"127.0.0.1:{hdfs.port}",
    }
    entries = "".join(f"<property><name>{k}</name><value>{v}</value></property>" for k, v in settings.items())
    home.write("core-site.xml", f"<configuration>{entries}</configuration>")
    home.variables["HADOOP_CONF_DIR"] = str(home.folder)
    home.reads_orders(f"hdfs://prod{PATH}", "--guess-version")
    home.reads_orders(f"hdfs://{PATH}", "--guess-version")


def test_a_forbidden_folder_is_not_retried(home: Home, hdfs: Hdfs) -> None:
    files = web_hdfs(hdfs.http_port)
    files.mkdir("/private")
    files.chmod("/private", "700")
    home.variables["HADOOP_USER_NAME"] = "stranger"
    home.fails("denied", "read", f"hdfs://127.0.0.1:{hdfs.port}/private/table")
