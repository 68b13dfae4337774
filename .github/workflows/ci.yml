name: CI
on:
  push: {branches: [main], tags: ["v*"]}
  pull_request:
permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-24.04
    # `.ci/run` installs Debian's packages.
    container: python:3.11-bookworm
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with: {init-shell: none}
      - run: .ci/run

  wheels:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: pypa/cibuildwheel@v3.2.1
      - uses: actions/upload-artifact@v4
        with: {name: wheels, path: wheelhouse/*.whl}
