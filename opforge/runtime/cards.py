"""Cards that kernels can be chosen for on a machine that does not have them."""

from dataclasses import replace

from opforge.errors import unknown_name
from opforge.generator import Target

_MIB = 1 << 20
# A tuning table goes by the driver's name for a card. The first of an architecture stands for it.
CARDS = {
    "T4": Target("Tesla T4", 75, 40, 4 * _MIB, 16),
    "A100": Target("NVIDIA A100-SXM4-80GB", 80, 108, 40 * _MIB, 32),
    "A10": Target("NVIDIA A10", 86, 72, 6 * _MIB, 16),
    "L40S": Target("NVIDIA L40S", 89, 142, 96 * _MIB, 24),
    "L4": Target("NVIDIA L4", 89, 58, 48 * _MIB, 24),
    "RTX4090": Target("NVIDIA GeForce RTX 4090", 89, 128, 72 * _MIB, 24),
    "H200": Target("NVIDIA H200", 90, 132, 60 * _MIB, 32),
    "H100": Target("NVIDIA H100 80GB HBM3", 90, 132, 50 * _MIB, 32),
    "B200": Target("NVIDIA B200", 100, 148, 126 * _MIB, 32),
    "RTX5090": Target("NVIDIA GeForce RTX 5090", 120, 170, 96 * _MIB, 24),
}


def card_named(name: str) -> Target:
    for short, card in CARDS.items():
        if name.replace(" ", "").upper() in (short, card.name.replace(" ", "").upper()):
            return card
    raise unknown_name("target", name, CARDS)


def card_for(arch: int) -> Target:
    """An architecture with no card in the table borrows the figures of the one before it."""
    nearest = max((card for card in CARDS.values() if card.arch <= arch), key=lambda card: card.arch)
    return nearest if nearest.arch == arch else replace(nearest, name=f"sm_{arch}", arch=arch, most_blocks=16)
