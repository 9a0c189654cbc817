# shellcheck shell=bash
# Source this from the repository's root to run the workflows' tests on Python 3.13, whose asyncio differs.
# It also installs pyright, and exports DALSEGNO_LIVE_PYRIGHT_BIN.

python313=$PWD/.cache/python313

if [[ ! -x $python313/bin/pyright ]]; then
    micromamba create --quiet --yes --prefix "$python313" --channel conda-forge \
        'python=3.13' pip pyright 'nodejs>=22'
fi
"$python313/bin/python" -m pip install --quiet --disable-pip-version-check --root-user-action ignore \
    --constraint constraints.txt --editable . hypothesis pytest pytest-timeout pytest-xdist
"$python313/bin/python" -m pytest --numprocesses auto --quiet tests/workflows tests/testing/test_drill_workflows.py
export DALSEGNO_LIVE_PYRIGHT_BIN=$python313/bin
