name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  nox:
    runs-on: ${{ matrix.os || 'ubuntu-24.04' }}
    strategy:
      fail-fast: false
      matrix:
        include:
          - { session: tests, python: "3.11" }
          - { session: tests, python: "3.14" }
          - { session: tests, python: "3.14", os: ubuntu-24.04-arm }
          - { session: tests, python: "3.14", os: macos-15 }
          - { session: tests, python: "3.14", os: windows-2025 }
          - { session: lint docs packages, python: "3.11" }
          - { session: converters fuzz, python: "3.11" }
          - { session: openvino web, python: "3.11" }
          - { session: training, python: "3.11" }
          - { session: gpu oclgrind, python: "3.11" }
          - { session: exporters, python: "3.11" }
          - { session: clients, python: "3.11" }
    env:
      # On macOS and Windows, the tests of what only Linux has skip themselves.
      FERRULE_TEST_STRICT: ${{ !contains(matrix.os, 'macos') && !contains(matrix.os, 'windows') && '1' || '' }}
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - if: runner.os == 'Linux'
        run: sudo apt-get update && sudo apt-get install -y --no-install-recommends pocl-opencl-icd oclgrind mesa-vulkan-drivers libvulkan1
      - run: pip install nox uv
      - run: nox -s ${{ matrix.session }}
