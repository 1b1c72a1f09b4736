steps:
  - label: Build %n
    key: build
    parallelism: 2 # Each job takes its own part of the matrix.
    commands:
      - python3 -m venv --clear .venv && .venv/bin/pip install --quiet -r tools.txt
      - .venv/bin/pinion-build build_matrix --locked
    artifact_paths: [dist/*.whl, dist/*.xml, dist/logs/*]
    timeout_in_minutes: 240

  - label: Publish
    depends_on: build
    if: build.branch == pipeline.default_branch && build.pull_request.id == null
    commands:
      - python3 -m venv --clear .venv && .venv/bin/pip install --quiet -r tools.txt
      - buildkite-agent artifact download "dist/*.whl" . --step build
      - .venv/bin/pinion-build index /mnt/wheels dist/*.whl # a folder that your web server shares
    timeout_in_minutes: 20
