#!/bin/sh
# Run tests on the oldest TensorFlow and Keras that pyproject.toml allows: check_oldest.sh [ARGUMENTS OF PYTEST]
set -eu
cd "$(dirname "$0")/.."
[ $# -gt 0 ] || set -- tests/storage/test_formats.py tests/inference/test_scheduler.py
venv=$(mktemp -d)
trap 'rm -rf "$venv"' EXIT
python3 -m venv "$venv"
"$venv/bin/python" -m pip install --quiet --disable-pip-version-check --editable . pytest hypothesis \
    tensorflow==2.18.0 keras==3.5.0
"$venv/bin/python" -m pytest --quiet "$@"
