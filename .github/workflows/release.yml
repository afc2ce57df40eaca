# A tag such as v0.1.0 builds the sdist and all wheels, tries them, and attaches them to a draft release.
# Started by hand, it does all but the last. It uploads nothing to a package index.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build-linux:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Check that the tag is the package's version
        if: github.ref_type == 'tag'
        run: grep -Fx "version = \"${GITHUB_REF_NAME#v}\"" pyproject.toml
      - uses: mamba-org/setup-micromamba@v2
      - run: make wheels
      - uses: actions/upload-artifact@v4
        with:
          name: dist-linux
          path: dist/

  build-macos:
    runs-on: macos-14
    strategy:
      matrix:
        python: ["3.10", "3.11", "3.14t"]
    env:
      ARCHFLAGS: -arch arm64
      MACOSX_DEPLOYMENT_TARGET: "11.0"
      _PYTHON_HOST_PLATFORM: macosx-11.0-arm64
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install build delocate
      - run: python -m build --outdir built
      - run: delocate-wheel --require-archs arm64 --wheel-dir dist built/*.whl
      - uses: actions/upload-artifact@v4
        with:
          name: dist-macos-${{ matrix.python }}
          path: dist/

  try:
    needs: [build-linux, build-macos]
    runs-on: ${{ matrix.os }}
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-14]
        python: ["3.10", "3.11", "3.14", "3.14t"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/download-artifact@v4
        with:
          pattern: dist-*
          merge-multiple: true
          path: dist
      - name: Install the wheel that fits, then what it needs
        run: |
          python -m pip install --no-deps --no-index --only-binary :all: --find-links dist shardline
          python -m pip install 'shardline[image]' -r requirements/demo.txt
      - run: python examples/demo.py

  draft:
    if: github.ref_type == 'tag'
    needs: try
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          pattern: dist-*
          merge-multiple: true
          path: dist
      - run: gh release create "$GITHUB_REF_NAME" --draft --verify-tag --repo "$GITHUB_REPOSITORY" dist/*
        env:
          GH_TOKEN: ${{ github.token }}
