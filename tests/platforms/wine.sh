#!/usr/bin/env bash
# Runs Python for Windows under Wine: wine.sh FOLDER ARGUMENT ...
# The first call fills FOLDER. It needs Debian's wine and wine64, and micromamba.
set -euo pipefail
folder=$(realpath -m "$1") && shift
python=$folder/python
export WINEPREFIX=$folder/wine WINEDEBUG=-all

if [ ! -e "$folder/.installed" ]; then
    rm -rf "$python" "$WINEPREFIX" && mkdir -p "$folder"
    wineboot -i && winecfg -v win10
    CONDA_OVERRIDE_WIN=10 micromamba create -q -y -p "$python" --platform win-64 -c conda-forge python=3.12
    rm "$python/DLLs/_wmi.pyd"  # Wine 8 cannot answer it, and Python does without
    cp tests/platforms/wine_gaps.py "$python/Lib/site-packages/sitecustomize.py"
    install=(python3 -m pip install --no-compile --only-binary :all: --target "$python/Lib/site-packages")
    install+=(--python-version 3.12 --platform win_amd64 -c constraints.txt)
    "${install[@]}" -r tests/platforms/packages.txt colorama
    "${install[@]}" --no-deps torch stable-baselines3 sb3-contrib
    touch "$folder/.installed"
fi

# After a crash, Wine either hangs or exits with 0.
fail_on_crash() {
    if ! sed --unbuffered '/^wine: Unhandled/q1'; then
        wineserver --kill
        return 1
    fi
}

# Wine's own C runtime lacks functions that NumPy needs, and its console cannot be redirected to a file.
export WINEDLLOVERRIDES="ucrtbase=n,b" KMP_AFFINITY=disabled WINEPATH="Z:$python/Library/bin" PYTHONPATH=".;tests"
: | wine "$python/python.exe" "$@" 2>&1 | fail_on_crash
