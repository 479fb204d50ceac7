"""The mendings, in the order in which they are applied. Each file is one, with its reason."""

from xrt.worker.export.mendings import erfc

MENDINGS = [erfc.MENDING]
