# Builds the site, and keeps it as an artifact of the run. It publishes nothing.
name: Docs

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  site:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: scripts/build_docs.sh
      - uses: actions/upload-artifact@v4
        with:
          name: site
          path: build/site
