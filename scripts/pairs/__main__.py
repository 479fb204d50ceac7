"""Score xrt on the frozen pairs: a source model with a wrong ONNX file, and with a healthy one.

    python -m scripts.pairs --build    make the files, and verify them without xrt
    python -m scripts.pairs            check each with no options

Both resume. To score again, delete the folder's results/.
"""

import sys

from scripts import direct, parts


def main() -> int:
    parser = parts.parser(__doc__, "pairs")
    parser.add_argument("--build", action="store_true")
    arguments = parser.parse_args()
    if arguments.build:
        from scripts.pairs import build

        with direct.Apart() as apart:
            return int(not build.build_all(arguments.folder, parts.chosen(sorted(build.PAIRS), arguments), apart))

    import xrt
    from scripts.pairs import score

    if not (names := sorted(path.parent.name for path in arguments.folder.glob("*/entry.json"))):
        parser.error(f"{arguments.folder} holds no pairs: run with --build first")
    with xrt.Workers() as workers:
        parts.measure(names, arguments, lambda name: score.measure(arguments.folder / name, workers))
    rows = dict(parts.results(names, arguments.folder))
    met = score.summarise(rows, len(names))
    score.compare(rows, arguments.folder)
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
