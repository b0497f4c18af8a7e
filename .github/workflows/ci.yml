name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "0 4 * * 1" # The libraries change while we don't.

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  list:
    runs-on: ubuntu-latest
    outputs:
      environments: ${{ steps.list.outputs.environments }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install tox tox-uv
      - id: list
        name: Every tox environment but the benchmarks
        run: |
          names=$(tox list --quiet --no-desc | grep -v '^bench$' | jq -Rnc '[inputs]')
          echo "environments=$names" >> "$GITHUB_OUTPUT"

  tox:
    needs: list
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        environment: ${{ fromJSON(needs.list.outputs.environments) }}
    env:
      UV_TORCH_BACKEND: cpu # The runners have no GPU, and little disk.
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install tox tox-uv
      # uv fetches the Python that the `newest` environments ask for.
      - run: tox -e ${{ matrix.environment }}

  core:
    strategy:
      fail-fast: false
      matrix:
        system: [macos-latest, windows-latest]
    runs-on: ${{ matrix.system }}
    timeout-minutes: 30
    env:
      # Windows has no time zones of its own, and does not read files as UTF-8.
      PYTHONUTF8: "1"
      TOX_OVERRIDE: testenv:core.deps+=tzdata;testenv.pass_env+=PYTHONUTF8
    steps:
      - run: git config --global core.autocrlf false # Stored files must keep their bytes.
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install tox tox-uv
      - run: tox -e core
