"""Add up the estimates that the TPU's compiler writes into an optimised program."""

import math
import re
from collections import Counter
from dataclasses import dataclass, field

_COMPUTATION = re.compile(r"(ENTRY )?%?([\w.-]+) .*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?([\w.-]+) = (.*?) ([a-z][\w-]*)\(")
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_COLLECTIVES = ("all-gather", "all-reduce", "reduce-scatter", "all-to-all", "collective-permute")


@dataclass
class Costs:
    """Of one run of a program on one chip."""

    cycles: Counter[str] = field(default_factory=Counter)  # by kind of operation and result
    collectives: Counter[str] = field(default_factory=Counter)
    collective_bytes: Counter[str] = field(default_factory=Counter)  # of the whole, unsharded tensors
    uncounted_loops: int = 0  # their trips aren't known, so each counts once

    def add(self, other: "Costs", times: int) -> None:
        for _ in range(times):
            self.cycles += other.cycles
            self.collectives += other.collectives
            self.collective_bytes += other.collective_bytes
        self.uncounted_loops += other.uncounted_loops if times else 0


def read_costs(program: str) -> Costs:
    computations: dict[str, list[str]] = {}
    entry, lines = "", []
    for line in program.splitlines():
        if header := _COMPUTATION.match(line):
            lines = computations[header[2]] = []
            entry = header[2] if header[1] else entry
        elif _INSTRUCTION.match(line):
            lines.append(line)
    costs, channels = Costs(), set()

    def called(line: str, role: str) -> list[str]:
        return computations[match[1]] if (match := re.search(rf"\b{role}=%?([\w.-]+)", line)) else []

    def has_matmul(lines: list[str]) -> bool:
        return any(" convolution(" in line or has_matmul(called(line, "calls")) for line in lines)

    def walk(lines: list[str], times: int, is_fused: bool) -> None:
        for line in lines:
            name, shape, operation = _INSTRUCTION.match(line).groups()  # type: ignore[union-attr]
            estimate = None if is_fused else re.search(r'"estimated_cycles":"(\d+)', line)
            inner = called(line, "calls")
            if estimate:
                kind = "matmul" if has_matmul(inner) else re.sub(r"[.\d]+(\.\w+)*$", "", name)
                costs.cycles[f"{kind} {_largest_array(shape)[1]}"] += times * int(estimate[1])
            if (kind := operation.removesuffix("-start")) in _COLLECTIVES:
                # A collective that overlaps several fusions is written into each of them.
                channel = re.search(r"channel_id=\d+", line)
                if (key := (kind, channel[0] if channel else name)) not in channels:
                    channels.add(key)
                    costs.collectives[kind] += times
                    costs.collective_bytes[kind] += times * _collective_bytes(operation, shape, line)
            if operation == "while":
                trips = _trips(line, called(line, "condition"))
                costs.uncounted_loops += trips is None
                walk(called(line, "body"), times * (trips or 1), is_fused)
            elif operation == "call":
                walk(called(line, "to_apply"), times, is_fused)
            else:
                walk(inner, times, is_fused or estimate is not None)

    walk(computations[entry], 1, False)
    return costs


def _trips(line: str, condition: list[str]) -> int | None:
    """XLA's own loops count from zero up to a constant."""
    if known := re.search(r'"known_trip_count":\{"n":"(\d+)"', line):
        return int(known[1])
    limits = re.findall(r" = [su]32\[\]\S* constant\((\d+)\)", "\n".join(condition))
    return int(limits[0]) if len(limits) == 1 and "direction=LT" in condition[-1] else None


def _arrays(shape: str) -> list[tuple[int, str]]:
    return [
        (math.prod(int(size) for size in match[3].split(",") if size) * int(match[2] or 8) // 8, match[0])
        for match in _ARRAY.finditer(shape)
    ]


def _largest_array(shape: str) -> tuple[int, str]:
    return max(_arrays(shape), default=(0, ""))


def _collective_bytes(operation: str, shape: str, line: str) -> int:
    if operation.endswith("-start") and operation != "all-reduce-start":  # its result also holds its operand
        return _largest_array(shape)[0]
    size = sum(size for size, _ in _arrays(shape))
    if operation == "reduce-scatter":
        listed = re.search(r"replica_groups=(?:\{\{([\d,]+)\}|\[\d+,(\d+)\])", line)
        size *= 1 if listed is None else int(listed[2]) if listed[2] else len(listed[1].split(","))
    return size
