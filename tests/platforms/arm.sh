#!/usr/bin/env bash
# Runs Python for aarch64 Linux under qemu-user: arm.sh FOLDER ARGUMENT ...
# The first call fills FOLDER. It needs Debian's qemu-user and mmdebstrap.
set -euo pipefail
folder=$(realpath -m "$1") && shift
root=$folder/root

if [ ! -e "$folder/.installed" ]; then
    rm -rf "$root" && mkdir -p "$folder"
    mmdebstrap --variant=extract --architectures=arm64 --include=python3,libstdc++6,libgomp1 bookworm "$root"
    packages=$root/usr/lib/python3/dist-packages
    install=(python3 -m pip install --no-compile --only-binary :all: --target "$packages" --python-version 3.11)
    install+=(--platform manylinux2014_aarch64 --platform=manylinux_2_2{6,7,8}_aarch64)
    "${install[@]}" -c constraints.txt -r tests/platforms/packages.txt
    "${install[@]}" --no-deps torch==2.9.1 $(grep -E '^(stable-baselines3|sb3-contrib)==' constraints.txt)  # a CPU build
    printf '#!/usr/bin/env bash\nexec qemu-aarch64 -cpu neoverse-n1 -L %q %q "$@"\n' "$root" "$root/usr/bin/python3" >"$folder/python"
    chmod +x "$folder/python"
    touch "$folder/.installed"
fi

# Tests start further interpreters, which must be emulated too.
export PYTHONEXECUTABLE=$folder/python PYTHONPATH=.:tests
exec "$folder/python" "$@"
