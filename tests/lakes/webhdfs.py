"""Lets PyIceberg write `hdfs://` locations over HTTP, since its own way needs Hadoop's C library."""

import getpass

from fsspec.implementations.webhdfs import WebHDFS
from pyarrow.fs import FileSystem, FSSpecHandler, PyFileSystem
from pyiceberg.io.pyarrow import PyArrowFileIO


def web_hdfs(port: int) -> WebHDFS:
    return WebHDFS("127.0.0.1", port, user=getpass.getuser())


class WebHdfsFileIO(PyArrowFileIO):
    def _initialize_hdfs_fs(self, scheme: str, netloc: str | None) -> FileSystem:
        return PyFileSystem(FSSpecHandler(web_hdfs(int(self.properties["webhdfs.port"]))))
