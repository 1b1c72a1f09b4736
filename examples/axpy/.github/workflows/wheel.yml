name: Wheel

on:
  pull_request:
  push:
    branches: [main]

permissions: {}

concurrency:
  group: wheel-${{ github.ref }}
  cancel-in-progress: true

jobs:
  wheel:
    name: Build, test and attest
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    permissions:
      contents: read # the checkout
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - run: .ci/run
      - name: Attest
        if: github.event_name == 'push'
        run: |
          printenv SIGNING_KEY > "$RUNNER_TEMP/key.pem"
          build/tools/bin/pinion-build attest dist/*.whl --key "$RUNNER_TEMP/key.pem"
        env:
          SIGNING_KEY: ${{ secrets.SIGNING_KEY }}
      - uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: wheel
          path: dist/
