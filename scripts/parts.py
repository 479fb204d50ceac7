"""Long measurements that resume after an interruption, and that several processes can share."""

import argparse
import json
import random
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any


def _part(text: str) -> slice:
    index, _, count = text.partition("/")
    if not (index.isdecimal() and count.isdecimal() and 1 <= int(index) <= int(count)):
        raise argparse.ArgumentTypeError(f"{text} is not a part such as 1/2")
    return slice(int(index) - 1, None, int(count))


def parser(description: str | None, folder: str) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    default = Path(__file__).resolve().parent.parent / "exports" / folder
    result.add_argument("--folder", type=Path, default=default, help=f"for files and results; default exports/{folder}")
    result.add_argument("--only", nargs="+", metavar="NAME", help="measure these, again if they have results")
    result.add_argument("--part", type=_part, default=slice(None), metavar="1/2", help="this share of the work")
    result.add_argument("--sample", type=int, metavar="N", help="only N of the names; a larger sample holds a smaller")
    result.add_argument("--seed", type=int, default=0, help="of the sample, and of the faults of scripts.locate")
    result.add_argument("--summary", action="store_true", help="print the figures from the results already there")
    return result


def chosen(names: Sequence[str], arguments: argparse.Namespace) -> list[str]:
    if unknown := sorted(set(arguments.only or []) - set(names)):
        raise SystemExit(f"There is no {', '.join(unknown)}. The names are: {', '.join(names)}")
    names = list(arguments.only or names)
    if arguments.sample is not None:
        names = random.Random(arguments.seed).sample(names, len(names))[: arguments.sample]
    return names[arguments.part]


def measure(names: Sequence[str], arguments: argparse.Namespace, one: Callable[[str], Any]) -> None:
    """Keep what `one` returns for each chosen name that has no result yet."""
    (results := arguments.folder / "results").mkdir(parents=True, exist_ok=True)
    for name in [] if arguments.summary else chosen(names, arguments):
        if arguments.only or not (results / f"{name}.json").exists():
            (partial := results / f"{name}.partial").write_text(json.dumps(one(name), indent=1))
            partial.replace(results / f"{name}.json")


def results(names: Sequence[str], folder: Path) -> Iterator[tuple[str, Any]]:
    for name in names:
        if (path := folder / "results" / f"{name}.json").exists():
            yield name, json.loads(path.read_text())
