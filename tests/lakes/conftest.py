"""Keeps every client in these tests away from the user's settings and from any real cloud."""

import os
from pathlib import Path

import pytest

for name in [name for name in os.environ if name.startswith(("AWS_", "AZURE_", "PYICEBERG_", "HADOOP_"))]:
    del os.environ[name]
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    no_proxy="127.0.0.1,localhost",
)
pytest.register_assert_rewrite("harness")

from harness import Home


@pytest.fixture
def home(tmp_path: Path) -> Home:
    return Home(tmp_path)
