"""Kubernetes' quantities, such as `2`, `1k` or `80Gi`."""

from decimal import Decimal, InvalidOperation

_SUFFIXES = {"m": Decimal("0.001"), "k": Decimal(10**3), "M": Decimal(10**6), "G": Decimal(10**9)} | {
    f"{letter}i": Decimal(1024**power) for power, letter in enumerate("KMGT", 1)
}


def quantity(amount: object, scale: int = 1) -> int:
    """A number of devices or of bytes, times `scale`. The API server rewrites 1000 as `1k`."""
    text = str(amount)
    suffix = next((suffix for suffix in _SUFFIXES if text.endswith(suffix)), "")
    try:
        number = Decimal(text.removesuffix(suffix))
        return int(number * _SUFFIXES.get(suffix, 1) * scale) if number.adjusted() < 18 else 10**18
    except (InvalidOperation, ValueError, OverflowError):
        # Other resources than devices, such as terabytes of a vendor's memory, have larger suffixes.
        if text.rstrip("i")[-1:] in "TPE" and text[:1].isdigit():
            return 10**18
        raise ValueError(f'"{text}" is not a quantity') from None
