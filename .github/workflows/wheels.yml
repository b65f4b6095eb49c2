# Builds one abi3 wheel for each platform, tries it, and keeps it as an artifact. Nothing is published.
name: Wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, macos-15-intel, windows-2025]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 120
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: PyO3/maturin-action@v1
        with:
          rust-toolchain: stable
          manylinux: "2_28"
          args: --release --out dist
      - name: Read a table
        run: |
          pip install dist/*.whl polars
          table=tests/fixtures/tables/copy_on_write/table
          python -c "import iceberg_changes as ic; assert len(ic.changes('$table', 'main~1').to_polars()) == 4"
          iceberg-changes log "$table"
      - name: Run the tests, which use fork and signals
        if: runner.os != 'Windows'
        run: |
          pip install --requirement tests/python/requirements.txt
          pytest
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.os }}
          path: dist/*.whl
          if-no-files-found: error
