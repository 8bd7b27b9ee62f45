"""The hardware's nominal limits, at its highest clocks."""

from ..runtime.card import Card

SHARED_BYTES_PER_CYCLE = 128

# Operations per cycle and multiprocessor, by compute capability. Tensor rates are given only where
# all cards of a capability share them.
_CONSUMER = {"fp32": 256, "fp64 cores": 4}
_A100 = {"fp32": 128, "fp64 cores": 64, "fp64": 128, "tf32": 1024, "bf16": 2048, "fp16": 2048}
_A100["int8"] = 4096
OPERATIONS = {
    (8, 0): _A100,
    (8, 6): _CONSUMER,
    (8, 9): _CONSUMER,
    (9, 0): {kind: 2 * count for kind, count in _A100.items()} | {"fp8": 8192},
    (12, 0): _CONSUMER,
}


def clock(card: Card) -> float:
    return 1e3 * card.attribute("CLOCK_RATE")


def memory_clock(card: Card) -> float:
    return 1e3 * card.attribute("MEMORY_CLOCK_RATE")


def shared_bandwidth(card: Card) -> float:
    return SHARED_BYTES_PER_CYCLE * card.all_multiprocessors * clock(card)


def operation_rate(card: Card, kind: str) -> float | None:
    per_cycle = OPERATIONS.get(card.capability, {}).get(kind)
    return per_cycle and per_cycle * card.all_multiprocessors * clock(card)
