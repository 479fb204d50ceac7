"""Put a witness into words. Only what was tried is said."""

from __future__ import annotations

from collections.abc import Callable

from xrt.core.tensors import largest
from xrt.core.wording import listed
from xrt.judge.accounting.describe import shown
from xrt.judge.accounting.operands import Trial
from xrt.judge.accounting.sizes import Size
from xrt.judge.accounting.witness import Search, Witness


def _threshold(differs: Callable[[int], bool | None], right: int, wrong: int) -> int:
    """The last value that is right, on the way from `right` to `wrong`."""
    while abs(wrong - right) > 1:
        middle = (right + wrong) // 2
        right, wrong = (right, middle) if differs(middle) else (middle, wrong)
    return right


def _size(size: Size, value: int, search: Search) -> str:
    def differs(length: int) -> bool | None:
        return next(map(search.differs, search.sized(size, [length])), None)

    name, axis = size.axes[0]
    several = sum(other.axes[0][0] == name and not other.is_batch for other in search.space.sizes) > 1
    subject = f"axis {axis} of `{name}`" if several else f"`{name}`"
    around = [differs(value + step) for step in range(4)]
    if around == [True, False, True, False]:
        parity = "odd" if value % 2 else "even"
        return f"when {subject} has an {parity} {'number of rows' if size.is_batch else 'length'}"
    if all(around) and value > size.usual and differs(size.usual) is False:
        last = _threshold(differs, size.usual, value)
        only = "" if any(map(differs, (1, last // 2, last - 1))) else "only "
        return f"{only}when {subject} " + (f"has more than {last} rows" if size.is_batch else f"is longer than {last}")
    return f"when {subject} has " + (f"{value} row{'s' * (value != 1)}" if size.is_batch else f"length {value}")


def _values(trial: Trial, witness: Witness, search: Search) -> str | None:
    names = listed((f"`{name}`" for name in trial.operands), 3)
    if not search.space.example.keys() >= set(trial.operands):
        reached = witness.showing.trial.feeds[trial.operands[0]].astype(float)
        return f"when its operand comes to {shown(reached.flat[abs(reached - trial.value).argmin()])}"
    if trial.value is not None:
        text = shown(trial.value)
        text = f"a text of {len(trial.value)} bytes" if isinstance(trial.value, bytes) and len(text) > 40 else text
        wide = any(trial.feeds[name][:1].size > 1 for name in trial.operands if trial.feeds[name].ndim)
        return f"when all of {names} is {text}" if trial.filled and wide else f"when {names} holds {text}"
    if trial.scale is not None:
        top = max(largest(trial.feeds[name]) for name in trial.operands)
        return f"with values in {names} up to {shown(float(f'{top:.2g}'))}"
    return None


def condition(witness: Witness, search: Search) -> str | None:
    """When the difference shows; None if it takes nothing special."""
    trial = witness.trial
    said = _values(trial, witness, search) if trial.operands else _size(*trial.size, search) if trial.size else None
    calls = f"by call {len(witness.calls)}" if len(witness.calls) > 1 else None
    return ", ".join(filter(None, (said, calls))) or None
