"""What a run's records support, in plain words. docs/report.md gives the rules."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from torchtune_gradnorm.analysis.updates import ROUNDING_FIX
from torchtune_gradnorm.analysis.verdict import verdict_on
from torchtune_gradnorm.records.history import History

LEAST_STEPS = 20
MOST_DETAILS = 200
_NOUNS = {
    "spike": "spike",
    "nonfinite": "non-finite step",
    "loss": "non-finite loss value",
    "rollback": "rollback",
}


class Finding(NamedTuple):
    topic: str
    claim: str
    evidence: str = ""
    details: Sequence[str] = ()
    alarming: bool = False


def findings(run: History) -> list[Finding]:
    observed = [_layers(run), _rounding(run), _incidents(run)]
    if verdict_on(run).is_trouble:
        claim = "No advice on clipping or batch size, as this run's gradients are not typical."
        return [Finding("Tuning", claim, "Fix what the verdict names first."), *observed]
    return [_clipping(run), _batch_size(run), *observed]


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _rounded(value: float) -> str:
    """Two significant digits, written out."""
    value = float(f"{value:.2g}")
    return f"{value:,.0f}" if value >= 10 else f"{value:g}"


def _unmeasured(run: History, topic: str, flag: str) -> Finding:
    if run.settings.get(flag):
        return Finding(topic, "Not measured yet: the run has reached no step that measures it.")
    return Finding(topic, f"Not measured: set {flag}=True.")


def _clipping(run: History) -> Finding:
    if not len((logged := run.series("grad_norm")).steps):
        return _unmeasured(run, "Clipping", "log_grad_norm")
    steps, norms = logged.finite()
    present = "This run does not clip."
    if (limit := run.settings.get("clip_grad_norm")) and len(norms):
        present = (
            f"The present limit, {limit:g}, clips {np.mean(norms > limit):.0%} "
            f"of the {_count(len(norms), 'logged step')}."
        )
    usual = norms[~np.isin(steps, [incident.step for incident in run.incidents]) & (norms > 0)]
    if len(usual) < LEAST_STEPS:
        claim = f"Too few steps to suggest a limit: it takes {LEAST_STEPS} sound ones."
        return Finding("Clipping", claim, present)
    later = usual[len(usual) // 10 :]
    suggested = float(f"{np.quantile(later, 0.95):.2g}")
    return Finding(
        "Clipping",
        f"Try clip_grad_norm={suggested:g}.",
        f"That is the 95th percentile of the norm after the run's first tenth, whose median is "
        f"{np.median(later):.3g}. It would have clipped {np.mean(norms > suggested):.0%} of all "
        f"logged steps. {present}",
    )


def _batch_size(run: History) -> Finding:
    topic = "Batch size"
    steps, table = run.table(["noise_scale/samples", "noise_scale/rel_error", "samples_per_step"])
    if not len(steps):
        return _unmeasured(run, topic, "log_noise_scale")
    known = np.flatnonzero(~np.isnan(table[:, 0]))
    if not len(known):
        return Finding(
            topic,
            "There is no noise scale yet.",
            f"After {_count(len(steps), 'measured step')}, the mean gradient cannot be told from "
            "zero. More steps, or a larger batch, would show it.",
        )
    scale, error, _ = table[known[-1]]
    low, high = error_band(scale, error)
    advised = _rounded(max(scale, 1))
    batch = np.nanmedian(table[:, 2])
    if batch < low:
        claim = f"The batch is below the noise scale: up to about {advised} samples, "
        claim += "a larger one should save steps."
    elif batch > max(high, 1):
        claim = f"The batch is above the noise scale: a smaller one, down to about {advised}, "
        claim += "may reach the same loss on less data."
    else:
        claim = "The batch is as near the noise scale as we can tell: keep your batch size."
    evidence = (
        f"A step has {batch:,.0f} samples. At step {steps[known[-1]]:,} the noise scale is "
        f"{_rounded(scale)} samples (95% interval: {_rounded(low)} to {_rounded(high)}). "
        "This is a rough guide: with Adam the best batch is often several times the noise scale, "
        "and the learning rate must be tuned again."
    )
    if known[-1] < len(steps) - 1:
        claim = f"Up to step {steps[known[-1]]:,}, {claim[0].lower()}{claim[1:]}"
        evidence += " It may be larger now: the mean gradient can no longer be told from zero."
    return Finding(topic, claim, evidence)


def error_band(scale: Any, rel_error: Any) -> tuple[Any, Any]:
    """Two standard errors either way, as factors, since the estimate is a ratio."""
    factor = np.exp(2 * np.minimum(rel_error, 5))
    return scale / factor, scale * factor


def _layers(run: History) -> Finding:
    names, (steps, norms) = run.layers("l2_norm/grad")
    if not names:
        return _unmeasured(run, "Layers", "log_layer_norms")
    norms = norms[np.isfinite(norms).all(axis=1)]
    if len(norms) < 10:
        return Finding("Layers", "Too few steps to judge: it takes 10 measured, finite ones.")
    fifth = len(norms) // 5
    # At most five, since a layer may die within the first steps.
    early, late = np.median(norms[: min(fifth, 5)], axis=0), np.median(norms[-fifth:], axis=0)
    details = list(_odd_layers(names, early, late, is_zero=~norms[-fifth:].any(axis=0)))
    evidence = (
        f"From the median norms of {_count(len(names), 'layer')} at the start and in the last "
        f"fifth of {len(steps):,} measured steps."
    )
    if not details:
        return Finding("Layers", "No layer's gradient vanishes or explodes.", evidence)
    claim = f"The gradient vanishes or explodes in {_count(len(details), 'layer')}."
    return Finding("Layers", claim, evidence, details[:MOST_DETAILS], alarming=True)


def _odd_layers(
    names: list[str], early: np.ndarray, late: np.ndarray, is_zero: np.ndarray
) -> Iterator[str]:
    peers = defaultdict(list)  # The same parameter in all the numbered layers.
    for name, norm in zip(names, late, strict=True):
        peers[re.sub(r"\b\d+\b", "", name)].append(norm)
    typical = {role: np.median(norms) for role, norms in peers.items() if len(norms) > 2}
    whole_early, whole_late = np.linalg.norm(early), np.linalg.norm(late)

    for name, before, now, zero in zip(names, early, late, is_zero, strict=True):
        peer = typical.get(re.sub(r"\b\d+\b", "", name), 0.0)
        change = f"its norm went from {before:.3g} to {now:.3g}"
        against_peers = f"its norm is {now:.3g}, against {peer:.3g} at other depths"
        if zero:
            yield f"{name} vanishes: its gradient is exactly zero throughout the last fifth."
        elif now * whole_early < before * whole_late / 100:
            yield f"{name} vanishes: {change}, over 100 times further than the whole norm fell."
        elif now < peer / 1000:
            yield f"{name} vanishes: {against_peers}."
        elif 0 < before < now / 10 and now > max(whole_early, whole_late / 10):
            yield f"{name} explodes: {change}, above the whole model's {whole_early:.3g} at first."
        elif 0 < peer < now / 100:
            yield f"{name} explodes: {against_peers}."


def _rounding(run: History) -> Finding:
    lost = run.series("update_lost_fraction").finite().values
    if not len(lost):
        sampled = [updates["update_lost_fraction"] for updates in run.updates.values()]
        lost = np.array([share for share in sampled if share is not None])
    if not len(lost):
        if run.updates or run.layers("l2_norm/param")[0]:
            return Finding("Rounding", "Not measured: this optimizer's update cannot be derived.")
        return _unmeasured(run, "Rounding", "log_optimizer_metrics")
    share = float(np.median(lost))
    evidence = (
        f"In the median of {_count(len(lost), 'measured step')}, {share:.1%} of the trained "
        "weights had an update too small to change them in their dtype."
    )
    if share < 0.1:
        return Finding("Rounding", "Few updates are lost to rounding.", evidence)
    is_wide = run.settings.get("dtype") in ("fp32", "fp64")
    fix = "raise the learning rate" + ("" if is_wide else ", or keep the weights in fp32")
    if any(updates.get("can_round") for updates in run.updates.values()):
        fix = f"set {ROUNDING_FIX}"
    return Finding(
        "Rounding", f"Many updates are lost to rounding: {fix}.", evidence, alarming=True
    )


def _incidents(run: History) -> Finding:
    skipped = int(run.series("skipped_steps").finite().values.max(initial=0))
    evidence = f"{_count(skipped, 'step')} skipped." if skipped else ""
    guards = ("on_grad_spike", "on_nonfinite_grad")
    if off := [f"{key}=ignore" for key in guards if run.settings.get(key) == "ignore"]:
        evidence += f" With {' and '.join(off)}, not all steps of these kinds are recorded."
    kinds = Counter(incident.kind for incident in run.incidents)
    if not kinds:
        return Finding("Incidents", "None recorded.", evidence.strip())
    if any(i.kind == "spike" and i.action != "skip" for i in run.incidents):
        evidence += " With on_grad_spike=skip, a recipe replays a spike and names its sample."
    if len(run.incidents) > MOST_DETAILS:
        evidence += f" The first {MOST_DETAILS} are listed, and all are in {run.file.name}."
    return Finding(
        "Incidents",
        " and ".join(_count(kinds[kind], noun) for kind, noun in _NOUNS.items() if kinds[kind])
        + ".",
        evidence.strip(),
        [incident.describe() for incident in run.incidents[:MOST_DETAILS]],
        alarming=True,
    )
