"""Ways to break a plan on purpose. An edit takes one stage's plan and returns another."""

from dataclasses import replace

from seamline.planning.plan import Communicate


def edited(plan, name, edit, batch=None):
    """`plan` with one stage changed, for one kind of batch or for all."""
    stages = {
        kind: tuple(edit(stage) if stage.declaration.name == name and batch in (None, kind) else stage for stage in its)
        for kind, its in plan.stages.items()
    }
    return replace(plan, stages=stages)


def rewrite(which, change):
    """Put `change(instruction)`, a list, in place of the first that is `which`: a class, a collective or an index."""

    def edit(stage):
        instructions = list(stage.plain_instructions())
        at = _find(instructions, which)
        return replace(stage, instructions=(*instructions[:at], *change(instructions[at]), *instructions[at + 1 :]))

    return edit


def drop(which):
    return rewrite(which, lambda instruction: [])


def double(which):
    return rewrite(which, lambda instruction: [instruction, instruction])


def alter(which, **changes):
    return rewrite(which, lambda instruction: [replace(instruction, **changes)])


def before(which, *instructions):
    return rewrite(which, lambda instruction: [*instructions, instruction])


def swap(which):
    """Swap an instruction with the next."""

    def edit(stage):
        instructions = list(stage.plain_instructions())
        at = _find(instructions, which)
        instructions[at : at + 2] = reversed(instructions[at : at + 2])
        return replace(stage, instructions=tuple(instructions))

    return edit


def redeclare(number, **changes):
    """Change what a branch declares, and leave the instructions as they were planned."""

    def edit(stage):
        branches = list(stage.declaration.branches)
        branches[number] = replace(branches[number], **changes)
        return replace(stage, declaration=replace(stage.declaration, branches=tuple(branches)))

    return edit


def rework(number, change):
    """Put `change(work)` in place of a branch's shared work."""

    def edit(stage):
        (work,) = stage.declaration.branches[number].shared_work
        return redeclare(number, shared_work=(change(work),))(stage)

    return edit


def both(first, second):
    return lambda stage: second(first(stage))


def _find(instructions, which):
    if isinstance(which, int):
        return which
    kinds = [each.collective if isinstance(each, Communicate) else type(each) for each in instructions]
    return kinds.index(which)
