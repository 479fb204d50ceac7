# Sourced by the other scripts: sets $root and $python, and makes the environment on first use.
# Usage: extras=dev; . scripts/env.sh
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${XRT_VENV:-$root/.venv}
python=$venv/bin/python
stamp=$venv/.installed-${extras:-plain}
wanted=$(cat "$root/pyproject.toml" "$root/constraints.txt" | cksum)$root

if [ "$(cat "$stamp" 2>/dev/null)" != "$wanted" ]; then
  echo "xrt: installing into $venv (about 3 GB, once)" >&2
  if [ ! -x "$python" ]; then
    for candidate in ${PYTHON:-} python3 python3.13 python3.12 python3.11 python; do
      "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && break
      candidate=
    done
    [ -n "$candidate" ] || { echo "error: xrt needs Python 3.11 or later. Install it, or set PYTHON." >&2; exit 2; }
    "$candidate" -m venv "$venv" >&2
  fi
  "$python" -m pip install --quiet --disable-pip-version-check --constraint "$root/constraints.txt" \
    --editable "$root${extras:+[$extras]}" >&2
  echo "$wanted" >"$stamp"
  echo "$wanted" >"$venv/.installed-plain"
fi
