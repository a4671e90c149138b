name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    name: Postgres ${{ matrix.postgres }}
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        # The oldest and the newest that are supported.
        postgres: [14, 18]
    services:
      postgres:
        image: postgres:${{ matrix.postgres }}
        env:
          POSTGRES_USER: a2a
          POSTGRES_PASSWORD: a2a
          POSTGRES_DB: a2a
        ports:
          - 127.0.0.1:5433:5432
        options: >-
          --health-cmd "pg_isready -h 127.0.0.1 -U a2a -d a2a"
          --health-interval 1s --health-timeout 3s --health-retries 60
    env:
      TEST_DATABASE_URL: postgres://a2a:a2a@127.0.0.1:5433/a2a
      # A service container allows 100 connections.
      RUST_TEST_THREADS: 2
    steps:
      - uses: actions/checkout@v4
        with:
          # The last release's programs come from history.
          fetch-depth: 0
      - uses: Swatinem/rust-cache@v2
      - run: scripts/test
      - run: scripts/last-release

  lint:
    runs-on: ubuntu-latest
    env:
      CARGO_TARGET_DIR: ${{ github.workspace }}/target
    steps:
      - uses: actions/checkout@v4
      - uses: Swatinem/rust-cache@v2
      - run: .ci/run --no-tests
