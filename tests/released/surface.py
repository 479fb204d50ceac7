"""List everything that a user's script, command line or report reader can name, one line each."""

import dataclasses
import enum
import inspect
import typing

import typer
from pydantic import BaseModel

import xrt
from xrt.cli.main import app


def _records(hint):
    if inspect.isclass(hint) and issubclass(hint, BaseModel):
        yield hint
        for field in hint.model_fields.values():
            yield from _records(field.annotation)
    for argument in typing.get_args(hint):
        yield from _records(argument)


def _python():
    for name in xrt.__all__:
        yield f"name {name}"
        thing = getattr(xrt, name)
        if inspect.isfunction(thing):
            for each in inspect.signature(thing).parameters.values():
                yield f"argument {name} {each.name} {each.kind.name}"
        elif typing.is_typeddict(thing):
            yield from (f"key {name} {key}" for key in thing.__annotations__)
        elif isinstance(thing, enum.EnumType):
            yield from (f"value {name} {member.name} {member.value}" for member in thing)
    for position, field in enumerate(dataclasses.fields(xrt.Options)):
        yield f"option {position} {field.name} {getattr(xrt.Options(), field.name)!r}"
    for record in _records(xrt.Report):
        yield from (f"field {record.__name__} {field.alias or name}" for name, field in record.model_fields.items())


def _command_line():
    for name, command in typer.main.get_command(app).commands.items():
        for each in command.params:
            if each.param_type_name == "argument":
                yield from (f"command {name} takes {count}" for count in ("one", "many")[: 1 + (each.nargs < 0)])
                continue
            takes = "switch" if each.is_flag else "repeatable" if each.multiple else "value"
            yield from (f"flag {name} {flag} {takes}" for flag in (*each.opts, *each.secondary_opts))


def surface():
    return {*_python(), *_command_line()}
