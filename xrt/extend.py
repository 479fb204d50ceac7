"""What a package imports to add a runtime or a file format. See "Adding a runtime" in docs/architecture.md."""

from xrt.core.errors import Stopped
from xrt.core.extension import (
    About,
    Devices,
    Format,
    LoadRequest,
    Mode,
    Passes,
    Placed,
    Releases,
    Runtime,
    Setup,
    Switch,
)

__all__ = [
    "About",
    "Devices",
    "Format",
    "LoadRequest",
    "Mode",
    "Passes",
    "Placed",
    "Releases",
    "Runtime",
    "Setup",
    "Stopped",
    "Switch",
]
