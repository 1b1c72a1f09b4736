# The bootstrap: it only generates the build's steps from steps.toml, and uploads them.
steps:
  - label: Choose the steps
    key: bootstrap
    # Through a file: in a pipe, the upload would hide a failure of the generator.
    commands:
      - mkdir -p reports
      - .ci/nox -s ci -- --dry-run > reports/pipeline.json
      - buildkite-agent pipeline upload reports/pipeline.json
    artifact_paths: reports/pipeline.json
    agents:
      queue: pinion-cpu
    timeout_in_minutes: 15
    retry:
      automatic:
        - exit_status: -1
          signal_reason: none
          limit: 2
