#!/usr/bin/env bash
# Sets up beside this script, with no network and no change to the host's Python, and runs the GPU check.
#   [PYTHON=python3] [CHECKOUT=folder] run.sh [--device cpu] [--only STEP...] [--out report.md]
# CHECKOUT is a working tree to check in place of the source that was packed.
set -euo pipefail
kit=$(cd "$(dirname "$0")" && pwd)
source=$(realpath -m "${CHECKOUT:-$kit/source}")
python=${PYTHON:-python3}

"$python" - <<'CHECK'
import importlib.util, sys
if sys.version_info[:2] != (3, 12):
    sys.exit("The kit's wheels are for Python 3.12. Set PYTHON to one.")
if missing := [name for name in ("torch", "numpy", "onnxruntime") if not importlib.util.find_spec(name)]:
    sys.exit(f"{sys.executable} lacks {', '.join(missing)}. Set PYTHON to one that has them.")
CHECK

for digests in "$kit"/*.sha256; do
    name=$(basename "$digests" .sha256)
    [ ! -e "$kit/$name.unpacked" ] || continue
    (cd "$kit" && sha256sum --quiet --check "$digests") || { echo "Unpack all of the $name archives first." >&2; exit 1; }
    cat "$kit/$name".[0-9][0-9] | tar xz --no-same-owner -C "$kit"
    touch "$kit/$name.unpacked"
done
[ -e "$kit/base.unpacked" ] || { echo "Unpack the base archives first." >&2; exit 1; }

if [ -d "$kit/wheels" ]; then
    # host.pth makes the host's packages importable, after the kit's own.
    "$python" -m venv --without-pip "$kit/env"
    "$python" -c 'import sys; print(*(each for each in sys.path if each.endswith("-packages")), sep="\n")' \
        > "$kit/env/lib/python3.12/site-packages/host.pth"
    pip=("$kit"/wheels/pip-*.whl)
    "$kit/env/bin/python" "${pip[0]}/pip" install --quiet --no-index --ignore-installed "${pip[0]}"
    "$kit/env/bin/python" -m pip install --quiet --no-index --no-deps --ignore-installed "$kit"/wheels/*.whl
    rm -r "$kit/wheels"
fi
"$kit/env/bin/python" -m pip install --quiet --no-index --no-deps --no-build-isolation --editable "$source"
export PYTHONPATH="$source/benchmarks:$source/tests"
"$kit/env/bin/python" -P -m gpu.weights "$kit/models"
export GPU_CHECK_NOTE="Parakeet's and turbo's matrices were rounded to int8 for the kit, and restored to their own type."
mkdir -p "$source/build/test-cache"
[ ! -d "$kit/models/test-cache" ] || cp -r "$kit/models/test-cache/." "$source/build/test-cache/"

# faster-whisper asks for cuBLAS 12 by name. Linking that name to torch's 13 saves the kit half a gigabyte.
newer=$("$python" -c 'import glob, sys; print(*[path for each in sys.path for path in glob.glob(f"{each}/nvidia/*/lib/libcublas.so.13")][:1])')
if [ -n "$newer" ]; then
    mkdir -p "$kit/lib"
    ln -sf "$newer" "$kit/lib/libcublas.so.12"
    export LD_LIBRARY_PATH="$kit/lib:$(dirname "$newer")${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
    GPU_CHECK_NOTE+=" faster-whisper had torch's cuBLAS 13, under the name of cuBLAS 12."
fi

export PATH="$kit/redis/bin:$PATH" HF_HUB_CACHE="$kit/models/hub" HF_HUB_OFFLINE=1
speech=()
[ ! -d "$kit/speech" ] || speech=(--speech "$kit/speech")
# The steps get what the set-up has left of nine minutes, so that the whole command stays under ten.
exec "$kit/env/bin/python" -P -m gpu.check --out "$kit/report.md" --seconds $((540 - SECONDS)) \
    "${speech[@]}" "$@"
