name: CI command

on:
  # Anyone can fire this trigger, and it holds secrets. So nothing of the pull request is checked out, no text
  # of the event reaches a script, and the bot checks the commenter's access before it uses the Buildkite token.
  issue_comment: # zizmor: ignore[dangerous-triggers]
    types: [created]

permissions: {}

# Two deliveries of one comment take turns. Different comments never wait for, or displace, each other.
concurrency:
  group: ci-command-${{ github.event.comment.id }}
  cancel-in-progress: false

jobs:
  answer:
    name: Answer the comment
    # Only saves starting a runner; the bot does the parsing. `contains` ignores case.
    if: github.event.issue.pull_request && contains(github.event.comment.body, 'ci')
    runs-on: ubuntu-24.04
    # Long enough to wait out GitHub's hourly rate limit.
    timeout-minutes: 75
    permissions:
      contents: read # the bot's code, and a branch's activity log
      pull-requests: write # the reply
    steps:
      # For a comment this is the default branch. The pull request's code must never run beside the token.
      - name: Check out the bot
        uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - name: Install its libraries
        run: |
          python3 -m venv .venv
          .venv/bin/pip install --quiet --require-hashes --only-binary :all: -r locks/bot.txt
      - name: Answer
        run: .venv/bin/python -m build_tools bot
        env:
          GITHUB_TOKEN: ${{ github.token }}
          BUILDKITE_API_URL: https://api.buildkite.com
          BUILDKITE_API_TOKEN: ${{ secrets.BUILDKITE_API_TOKEN }}
          BUILDKITE_ORGANIZATION: ${{ vars.BUILDKITE_ORGANIZATION }}
          BUILDKITE_PIPELINE: ${{ vars.BUILDKITE_PIPELINE }}
          CI_ALLOWED_USERS: ${{ vars.CI_ALLOWED_USERS }}
