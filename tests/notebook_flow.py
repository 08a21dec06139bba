"""Which cells of a notebook depend on which, as their source shows it."""

import symtable
from typing import NamedTuple

_RUN_AT_ONCE = {"lambda", "listcomp", "setcomp", "dictcomp", "genexpr"}


class Flow(NamedTuple):
    """A cell's names. What it reads includes what the notebook's functions read, if it mentions them."""

    reads: set
    results: set
    functions: set


def flows(sources):
    tables = [symtable.symtable(source, "cell", "exec") for source in sources]
    bodies = [{it.get_name(): _globals(it) for it in table.get_children() if _is_named(it)} for table in tables]
    read_by = {name: names for body in bodies for name, names in body.items()}
    found = []
    for table, body in zip(tables, bodies, strict=True):
        assigned = {it.get_name() for it in table.get_symbols() if it.is_assigned()}
        reads = {it.get_name() for it in table.get_symbols() if it.is_referenced()}
        reads.update(*(_globals(it) for it in table.get_children() if not _is_named(it)))
        while more := {name for it in reads for name in read_by.get(it, ())} - reads:
            reads |= more
        found.append(Flow(reads - assigned, assigned - set(body), set(body)))
    return found


def stale_mixtures(sources):
    """Each cell that uses a choice together with an earlier result of that choice, with the choice's name.

    After a change of the choice, running only that cell would put the new name on the old result.
    """
    choices, *lesson = flows(sources)
    made_from = {}
    for source, flow in zip(sources[1:], lesson, strict=True):
        now = flow.reads & (choices.results | choices.functions)
        earlier = {choice for name in flow.reads for choice in made_from.get(name, ())}
        yield from ((source, choice) for choice in sorted(now & earlier))
        made_from |= dict.fromkeys(flow.results, now | earlier)


def _is_named(scope):
    return scope.get_name() not in _RUN_AT_ONCE


def _globals(scope):
    own = {it.get_name() for it in scope.get_symbols() if it.is_global()}
    return own.union(*map(_globals, scope.get_children()))
