steps:
  - label: Build, test and attest
    commands:
      - .ci/run
      # Signs with the key that ENGINE_SIGNING_KEY names, or else as this job, in Sigstore's public log.
      - |
        if [ "$$BUILDKITE_BRANCH" = main ] && [ "$$BUILDKITE_PULL_REQUEST" = false ]; then
          build/tools/bin/pinion-build attest dist/*.whl
        fi
    artifact_paths: dist/*
    timeout_in_minutes: 30
