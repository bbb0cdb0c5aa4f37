"""The last update from an optimizer's state, in arithmetic that serves torch, numba and Triton."""

from typing import Any


def last_update(
    # Quoted, since Triton evaluates annotations.
    weight: "Any",
    exp_avg: "Any",
    root: "Any",
    rate: "Any",
    correction: "Any",
    eps: "Any",
    decay: "Any",
) -> Any:
    """`rules.Rule` derives it. `root` is the square root of exp_avg_sq, and is overwritten.

    The operations are in place, so that torch holds three temporaries at most.
    """
    root *= correction
    root += eps
    update = exp_avg * rate
    update /= root
    decayed = weight + update
    decayed *= decay
    update += decayed
    return update
