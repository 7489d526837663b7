"""A compiled model as one closed value, with its printer, its verifier and its interpreter."""

from ferrule.module.calls import NodeCallee, expected_shapes, make_call
from ferrule.module.contract import Callee, Entry, Event, ModuleProvider, Run, stopped
from ferrule.module.interpreter import Interpreter, Machine, has_type
from ferrule.module.lifetimes import assign_slots, ends_run, last_uses
from ferrule.module.messages import Finding, Message, message_of
from ferrule.module.overlaps import overlapping
from ferrule.module.printer import format_module
from ferrule.module.records import record
from ferrule.module.statements import (
    Alloc,
    Assume,
    Bind,
    Block,
    Call,
    Check,
    Copy,
    If,
    Launch,
    Let,
    Module,
    Operand,
    ReadSize,
    Require,
    Statement,
    While,
    Work,
)

__all__ = [
    "Alloc",
    "Assume",
    "Bind",
    "Block",
    "Call",
    "Callee",
    "Check",
    "Copy",
    "Entry",
    "Event",
    "Finding",
    "If",
    "Interpreter",
    "Launch",
    "Let",
    "Machine",
    "Message",
    "Module",
    "ModuleProvider",
    "NodeCallee",
    "Operand",
    "ReadSize",
    "Require",
    "Run",
    "Statement",
    "While",
    "Work",
    "assign_slots",
    "ends_run",
    "expected_shapes",
    "format_module",
    "has_type",
    "last_uses",
    "make_call",
    "message_of",
    "overlapping",
    "record",
    "stopped",
]
