name: Wheels

on:
  pull_request:
  push:
    branches: [main]

permissions: {}

concurrency:
  group: wheels-${{ github.ref }}
  cancel-in-progress: true

jobs:
  build:
    name: Build part ${{ matrix.part }}
    runs-on: ubuntu-24.04
    timeout-minutes: 240
    permissions:
      contents: read # the checkout
    strategy:
      fail-fast: false
      matrix:
        part: [1, 2]
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - run: python3 -m venv .venv && .venv/bin/pip install --quiet -r tools.txt
      - run: .venv/bin/pinion-build build_matrix --locked --shard "$PART"
        env:
          PART: ${{ matrix.part }}/${{ strategy.job-total }}
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: wheels-${{ matrix.part }}
          path: dist/
