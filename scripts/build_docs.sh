#!/usr/bin/env bash
# Builds the manual into build/site. Any warning or broken link fails it.
set -euo pipefail
cd "$(dirname "$0")/.."

scripts/setup.sh docs
rm -rf build/site
.venv/bin/sphinx-build --quiet --fail-on-warning --conf-dir docs --doctree-dir build/doctrees \
  --fresh-env . build/site
echo "Open build/site/index.html."
