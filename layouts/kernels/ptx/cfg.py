"""A kernel's control-flow graph, ordered so that divergent threads reconverge as in a warp."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from layouts.core import limits
from layouts.core.errors import LayoutError
from layouts.kernels.ptx.instructions import Instruction, get_register_names

_TERMINATOR_OPCODES = ("bra", "brx", "ret", "exit", "trap")


@dataclass(eq=False)
class BasicBlock:
    """A basic block whose `terminator` branches to one of `targets`, or exits.

    Threads that do not execute the terminator continue at `fallthrough`. `index` is the block's
    position in the PTX text.
    """

    index: int
    body: list[Instruction] = field(default_factory=list)
    terminator: Instruction | None = None
    targets: list[BasicBlock] = field(default_factory=list)
    fallthrough: BasicBlock | None = None

    @property
    def successors(self) -> list[BasicBlock]:
        return [*self.targets, *filter(None, [self.fallthrough])]


@dataclass(eq=False)
class CfgLoop:
    """A loop of the CFG. Each iteration starts at `header`.

    `body` lists `header` first, then the other blocks and nested loops in execution order. `blocks`
    also includes the blocks of nested loops.
    """

    body: list[BasicBlock | CfgLoop]
    header: BasicBlock
    blocks: set[BasicBlock]

    @property
    def instructions(self) -> list[Instruction]:
        """The instructions of `blocks` other than their terminators, in no particular order."""
        return [instruction for block in self.blocks for instruction in block.body]


def build_cfg(body: Sequence[Instruction]) -> list[BasicBlock]:
    """Split `body` into linked basic blocks. The first is the entry, and the last is empty."""
    blocks, blocks_by_label = [BasicBlock(0)], dict[str, BasicBlock]()
    target_lists = (
        get_register_names(instruction.sources)
        for instruction in body
        if instruction.opcode == "targets"
    )
    jump_tables = {name: targets for name, *targets in target_lists}
    # Most labels exist only for debug information, and do not start a block.
    branch_labels = {
        name
        for instruction in body
        if instruction.opcode in ("bra", "targets")
        for name in get_register_names(instruction.sources)
    }
    for instruction in body:
        label = (
            get_register_names(instruction.sources)[0] if instruction.opcode == "label" else None
        )
        if label and label not in branch_labels:
            continue
        if blocks[-1].terminator or (label and blocks[-1].body):
            blocks.append(BasicBlock(len(blocks)))
        if label:
            blocks_by_label[label] = blocks[-1]
        elif instruction.opcode in _TERMINATOR_OPCODES:
            blocks[-1].terminator = instruction
        elif instruction.opcode != "targets":
            blocks[-1].body.append(instruction)
    blocks.append(BasicBlock(len(blocks)))
    for block, next_block in itertools.pairwise(blocks):
        terminator = block.terminator
        block.fallthrough = next_block if terminator is None or terminator.guard else None
        if terminator and terminator.opcode in ("bra", "brx"):
            name = "".join(get_register_names(terminator.sources[-1:]))
            target_names = jump_tables.get(name) or [name]
            if missing := [label for label in target_names if label not in blocks_by_label]:
                raise LayoutError(f"line {terminator.line}: undefined label {missing[0]!r}")
            block.targets = [blocks_by_label[target_name] for target_name in target_names]
    return blocks


def _iter_strong_components(
    entry_blocks: Sequence[BasicBlock], subgraph: set[BasicBlock]
) -> Iterator[list[BasicBlock]]:
    """Yield the strongly connected components of `subgraph` in reverse topological order.

    This is Tarjan's algorithm without recursion, starting from `entry_blocks`. Each component lists
    its entry block first.
    """
    visit_index: dict[BasicBlock, int] = {}
    low_link: dict[BasicBlock, int] = {}
    stack: list[BasicBlock] = []
    dfs_stack: list[tuple[BasicBlock | None, Iterator[BasicBlock], int]] = [
        (None, iter(entry_blocks), 0)
    ]
    while dfs_stack:
        block, successors, stack_height = dfs_stack[-1]
        successor = next((candidate for candidate in successors if candidate in subgraph), None)
        if successor is not None and successor not in visit_index:
            visit_index[successor] = low_link[successor] = len(visit_index)
            dfs_stack.append((successor, iter(successor.successors), len(stack)))
            stack.append(successor)
            continue
        if successor is None:
            dfs_stack.pop()
            if block and low_link[block] == visit_index[block]:
                yield stack[stack_height:]
                for member in stack[stack_height:]:
                    del low_link[member]
                del stack[stack_height:]
            block, successor = dfs_stack[-1][0] if dfs_stack else None, block
        if block and successor in low_link:
            low_link[block] = min(low_link[block], low_link[successor])


def build_loop_tree(
    entry_blocks: Sequence[BasicBlock], subgraph: set[BasicBlock], depth: int = 0
) -> list[BasicBlock | CfgLoop]:
    """Return the blocks of `subgraph` in topological order, with cycles nested as loops.

    Every block follows all its predecessors, except along a back edge to a loop header. Blocks that
    are unreachable from `entry_blocks` are omitted.
    """
    if depth > limits.MAX_DEPTH:
        raise LayoutError(f"loops are nested more than {limits.MAX_DEPTH} levels deep")
    region: list[BasicBlock | CfgLoop] = []
    for header, *loop_blocks in _iter_strong_components(entry_blocks, subgraph):
        if loop_blocks or header in header.successors:
            body = build_loop_tree(header.successors, {*loop_blocks}, depth + 1)
            region.append(CfgLoop([header, *body], header, {header, *loop_blocks}))
        else:
            region.append(header)
    return region[::-1]


def iter_blocks(region: Sequence[BasicBlock | CfgLoop]) -> Iterator[BasicBlock]:
    """Yield the basic blocks of `region` in order, including those of nested loops."""
    for node in region:
        yield from iter_blocks(node.body) if isinstance(node, CfgLoop) else [node]


def iter_loops(region: Sequence[BasicBlock | CfgLoop]) -> Iterator[CfgLoop]:
    """Yield every loop in `region`, outer loops before the loops nested in them."""
    for node in region:
        yield from (node, *iter_loops(node.body)) if isinstance(node, CfgLoop) else ()
