name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
          fetch-depth: 0  # The upgrade test takes the last release from the history.
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: sudo apt-get update && sudo apt-get install --yes busybox-static debian-archive-keyring
      - name: Lint and test, as root so that the sandbox has real nodes
        run: sudo env "PATH=$PATH" .ci/run
      - run: sudo env "PATH=$PATH" CI=true make test-long

  image:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: sudo apt-get update && sudo apt-get install --yes buildah busybox-static debian-archive-keyring debootstrap python3-venv
      - run: sudo make test-image
