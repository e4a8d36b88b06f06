#!/bin/sh
# Install from a wheel and from a git URL, and train, generate and label outside the checkout:
#     check_install.sh PYTHON [FLAGS OF TRAIN]
# PYTHON must have the dependencies. Without flags this trains the tiny model; pass --strategy single for the demo.
set -eu
clone=$(cd "$(dirname "$0")/.." && pwd)
python=$(cd "$(dirname "$1")" && pwd)/$(basename "$1")
shift
[ $# -gt 0 ] || set -- --config "$clone/configs/tiny.toml" --layers 1 --steps 2 --distill_steps 0
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
git clone --quiet "$clone" source
"$python" -m pip wheel --quiet --disable-pip-version-check --no-deps ./source
for origin in ctrl_ft-*.whl "git+file://$clone"; do
    rm -rf site runs
    "$python" -m pip install --quiet --disable-pip-version-check --no-deps --target site "$origin"
    export PYTHONPATH="$work/site"
    "$python" -c 'import ctrl_ft, sys; sys.exit(not ctrl_ft.__file__.startswith(sys.argv[1]))' "$work"
    test -f site/ctrl_ft/evaluation/report.html -a -f site/ctrl_ft/serving/playground.html
    test -f site/ctrl_ft/inference/general_prompts.txt -a -f site/ctrl_ft/inference/general_tools.jsonl
    "$python" site/bin/ctrl-ft train "$@" --output runs/check
    "$python" site/bin/ctrl-ft generate --model runs/check --prompt "It was" --max_tokens 4 --precision float32
    "$python" site/bin/ctrl-ft attribute --model runs/check --text "Return the length of a list."
done
echo "Both installs work."
