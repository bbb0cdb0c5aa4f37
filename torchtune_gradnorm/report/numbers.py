"""Numbers as the page shows and stores them."""

import math

import numpy as np


def format_number(value: float) -> str:
    return f"{value:.4g}" if math.isfinite(value) else "not finite"


def to_json_list(values: np.ndarray, digits: int = 6) -> list[float | None]:
    """Rounded, which halves the page. JSON has no NaN, so what is not finite is None."""
    rounded = (float(f"{value:.{digits}g}") for value in values.tolist())
    return [value if math.isfinite(value) else None for value in rounded]
