name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    # The guest's kernel and Open MPI's source are Debian's packages.
    runs-on: ubuntu-24.04
    container:
      image: rust:1-bookworm
      # Ranks read each other's memory, and a launcher's orphans need a reaper.
      options: --init --cap-add SYS_PTRACE --shm-size 1g
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory "$PWD"
      - run: .ci/run

  licences:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: EmbarkStudios/cargo-deny-action@v2
        with:
          command: check bans licenses sources
