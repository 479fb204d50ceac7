"""A lean environment for each release of a runtime that is asked for, made by uv and kept in the cache folder."""

from __future__ import annotations

import ast
import contextlib
import functools
import json
import os
import platform
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout
from packaging.version import Version

from xrt.core.errors import Stopped
from xrt.core.extension import Releases
from xrt.core.wording import gist
from xrt.storage import shelf

# A scan looks for new releases once in this time.
LIST_SECONDS = 3600
# Written last, so a folder without it is an install that was cut short.
_WHOLE = "xrt-environment.json"
# uv reads none of pip's settings, and most users have only those.
_FROM_PIP = {
    "index-url": "UV_INDEX_URL",
    "extra-index-url": "UV_EXTRA_INDEX_URL",
    "find-links": "UV_FIND_LINKS",
    "trusted-host": "UV_INSECURE_HOST",
    "cert": "SSL_CERT_FILE",
    "client-cert": "SSL_CLIENT_CERT",
    "proxy": "HTTPS_PROXY",
}
# uv's exit code for a requirement that nothing meets. Any other is a failure of its own or of the network.
_UNSATISFIABLE = 1


def root() -> Path:
    return shelf.root() / "environments"


def _home() -> Path:
    return root() / f"{sys.implementation.cache_tag}-{sys.platform}-{platform.machine()}"


def _python(folder: Path) -> Path:
    return folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


@functools.lru_cache(4)
def _pip_settings(_: object) -> dict[str, str]:
    """The variables win over `install`, and that over `global`. Without pip, there are only the variables."""
    said = subprocess.run([sys.executable, "-m", "pip", "config", "list"], capture_output=True, text=True).stdout
    listed = dict(line.split("=", 1) for line in said.splitlines() if "=" in line)
    settings = {}
    for key in (*_FROM_PIP, "no-index"):
        found = [ast.literal_eval(listed[name]) for name in (f"install.{key}", f"global.{key}") if name in listed]
        if value := os.environ.get("PIP_" + key.upper().replace("-", "_")) or next(iter(found), None):
            settings[key] = value
    return settings


def _uv(*arguments: str, given: str = "") -> subprocess.CompletedProcess[str]:
    import uv

    pip = dict(_pip_settings(tuple(sorted(os.environ.items()))))
    # pip passes over a folder that is not there, and uv stops at it.
    pip["find-links"] = ",".join(at for at in pip.get("find-links", "").split() if "://" in at or os.path.exists(at))
    variables = {name: pip[key] for key, name in _FROM_PIP.items() if pip.get(key)}
    flags = ["--no-index"] * (pip.get("no-index", "0").lower() not in ("0", "false", "no", "off"))
    flags += ["--only-binary", ":all:"] if arguments[0] == "pip" else ["--no-project"]
    command = [uv.find_uv_bin(), *arguments, *flags, "--quiet", "--no-python-downloads"]
    # The user's project may pin or override the very package that is asked for.
    return subprocess.run(
        command, input=given, env={**variables, **os.environ}, cwd=_home(), capture_output=True, text=True
    )


def _newest(requirement: str) -> str | None:
    plain = ("--no-deps", "--no-header", "--no-annotate", "--prerelease", "disallow")
    done = _uv("pip", "compile", "-", *plain, "--python", sys.executable, given=requirement)
    if done.returncode not in (0, _UNSATISFIABLE):
        raise Stopped("absent", f"the package index cannot be reached ({gist(done.stderr)})")
    return None if done.returncode else done.stdout.partition("==")[2].split()[0]


def available(releases: Releases) -> list[str]:
    """Each supported release that has a wheel for this Python and platform, oldest first."""
    _home().mkdir(parents=True, exist_ok=True)
    file = _home() / f"{releases.wheel}.json"
    with FileLock(f"{file}.lock"):
        with contextlib.suppress(OSError, ValueError):
            if 0 <= time.time() - file.stat().st_mtime < LIST_SECONDS:
                return list(json.loads(file.read_bytes()))
        # uv lists no versions, and asking it again and again keeps to one reading of the user's settings.
        found: list[str] = []
        while version := _newest(f"{releases.wheel}>={releases.oldest}" + (f",<{found[0]}" if found else "")):
            found.insert(0, version)
        if not found:
            raise Stopped("absent", f"the package index offers no wheel of {releases.wheel} here, or cannot be reached")
        file.write_text(json.dumps(found))
        return found


def _whole(folder: Path) -> bool:
    return (folder / _WHOLE).is_file() and _python(folder).exists()


def kept(releases: Releases) -> dict[str, str]:
    """The interpreter of each release that is installed."""
    folders = [folder for folder in _home().glob(f"{releases.wheel}==*/") if _whole(folder)]
    return {folder.name.partition("==")[2]: str(_python(folder)) for folder in folders}


def install(releases: Releases, version: str) -> str:
    """Its interpreter. Raises `Stopped` if it cannot be installed."""
    folder = _home() / f"{releases.wheel}=={version}"
    _home().mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not _whole(folder):
            shutil.rmtree(folder, ignore_errors=True)
            old = releases.numpy_2_from and Version(version) < Version(releases.numpy_2_from)
            wanted = [folder.name, "numpy<2" if old else "numpy", "onnx", "ml-dtypes"]
            python = ("--python", str(_python(folder)))
            done = _uv("venv", "--python", sys.executable, str(folder))
            if not done.returncode:
                done = _uv("pip", "install", *python, *wanted, "--excludes", "-", given="\n".join(releases.without))
            if done.returncode:
                shutil.rmtree(folder, ignore_errors=True)
                raise Stopped("absent", f"it cannot be installed ({gist(done.stderr)})")
            (folder / _WHOLE).write_text(json.dumps({"format": 1, "requirements": wanted}))
    return str(_python(folder))


def _folders() -> Iterator[Path]:
    """Only what has its lock beside it was made here."""
    return (lock.with_suffix("") for lock in sorted(root().glob("*/*==*.lock")) if lock.with_suffix("").is_dir())


def listing() -> list[str]:
    from natsort import natsorted

    return natsorted({marker.parent.name for marker in root().glob(f"*/*==*/{_WHOLE}")})


def clear() -> int:
    """Delete every environment that is not being installed, and return how many went."""
    count = 0
    for folder in {*_folders(), *(marker.parent for marker in root().glob(f"*/*==*/{_WHOLE}"))}:
        with contextlib.suppress(Timeout), FileLock(f"{folder}.lock", timeout=0):
            (folder / _WHOLE).unlink(missing_ok=True)
            shutil.rmtree(folder)
            count += 1
    return count
