# Sourced by the other scripts: sets $root and $python, and makes the environment on first use.
# Usage: extras=dev; . scripts/env.sh
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${XRT_VENV:-$root/.venv}
python=$venv/bin/python
stamp=$venv/.installed-${extras:-plain}
wanted=$(cat "$root/pyproject.toml" "$root/constraints.txt" | cksum)$root

install_xrt() {
  "$python" -m pip install --quiet --disable-pip-version-check "$@" --editable "$root${extras:+[$extras]}" >&2
}

if [ "$(cat "$stamp" 2>/dev/null)" != "$wanted" ]; then
  echo "xrt: installing into $venv (about 3 GB, once)" >&2
  # Only a folder that this script made, and never finished, may be removed.
  if [ -e "$venv/.unfinished" ]; then rm -rf "$venv"; fi
  if [ ! -x "$python" ]; then
    # TensorFlow's wheels come months after a new Python, so the newest is tried last.
    for candidate in ${PYTHON:-} python3.13 python3.12 python3.11 python3 python; do
      "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && break
      candidate=
    done
    [ -n "$candidate" ] || { echo "error: xrt needs Python 3.11 or later. Install it, or set PYTHON." >&2; exit 2; }
    if [ ! -e "$venv" ]; then mkdir -p "$venv" && touch "$venv/.unfinished"; fi
    "$candidate" -m venv "$venv" >&2
  fi
  if ! install_xrt --constraint "$root/constraints.txt"; then
    echo "xrt: the tested versions did not install here, so trying the newest that do" >&2
    install_xrt || {
      echo "error: xrt did not install. It needs the package index, and Python 3.11 to 3.13: set PYTHON to one." >&2
      exit 2
    }
  fi
  rm -f "$venv/.unfinished"
  echo "$wanted" >"$stamp"
  echo "$wanted" >"$venv/.installed-plain"
fi
