#!/usr/bin/env bash
# Sets everything up and runs the demo. Arguments go to `gengap demo`.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)

"$root/scripts/setup.sh"
"$root/.venv/bin/gengap" demo "$@"
