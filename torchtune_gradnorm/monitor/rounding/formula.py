"""Adam's step and its random bits, in arithmetic that serves torch, numba and Triton."""

from typing import Any

_LOW_32 = 0xFFFFFFFF


def adam_step(
    # Quoted, since Triton evaluates annotations.
    weight: "Any",
    gradient: "Any",
    exp_avg: "Any",
    exp_avg_sq: "Any",
    factors: "Any",
    sqrt: "Any",
) -> tuple[Any, Any, Any]:
    """The new weight and moments, in float32. `step.factors_of` gives the `factors`."""
    gradient_scale, l2, decay, rest1, rest2, eps, rate, correction = factors
    gradient = gradient * gradient_scale + l2 * weight
    exp_avg = exp_avg + (gradient - exp_avg) * rest1
    exp_avg_sq = exp_avg_sq + (gradient * gradient - exp_avg_sq) * rest2
    update = rate * exp_avg / (sqrt(exp_avg_sq) * correction + eps) + decay * weight
    return weight - update, exp_avg, exp_avg_sq


def random_bits(position: "Any", step: "Any", weight_bits: "Any") -> tuple[Any, Any, Any]:
    """Three 16-bit numbers, from a hash of int64 values that are equal on all replicas of a weight.

    So replicas round alike and a resume repeats the run, with no generator to store. The weight's
    own bits make layers and shards differ. Each product stays within 63 bits.
    """
    bits = (position * 0x2545F491 + step * 0x61C88647 + weight_bits) & _LOW_32
    bits = ((bits ^ (bits >> 16)) * 0x7FEB352D) & _LOW_32
    bits = ((bits ^ (bits >> 15)) * 0x5BD1E995) & _LOW_32
    bits = bits ^ (bits >> 16)
    return bits & 0xFFFF, bits >> 16, (bits >> 8) & 0xFFFF
