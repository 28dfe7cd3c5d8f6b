# shellcheck shell=bash
# Sourced by the scripts in this directory. Changes to the repository's root.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

TOOLS_DIRECTORY=$PWD/target/tools
export PATH=$TOOLS_DIRECTORY/venv/bin:$PATH:$TOOLS_DIRECTORY/conda/bin

# Name filters of the ignored tests that need a release build or the previous release, or take minutes.
# .ci/run skips them, and .ci/release runs them.
# shellcheck disable=SC2034
SLOW_TEST_FILTERS=(previous_release spanish hundred_thousand two_hundred_kills minute_long_outage)

run_step() {
    echo "== [$((SECONDS / 60)) min] $*"
    "$@"
}
