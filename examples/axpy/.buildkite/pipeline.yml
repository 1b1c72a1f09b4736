steps:
  - label: Build, test and attest
    commands:
      - .ci/run
      # Signs as this job, through Sigstore, or with the key that ENGINE_SIGNING_KEY names.
      - |
        if [ "$$BUILDKITE_BRANCH" = main ] && [ "$$BUILDKITE_PULL_REQUEST" = false ]; then
          .venv/tools/bin/pinion-build attest dist/*.whl
        fi
    artifact_paths: dist/*
    timeout_in_minutes: 30
