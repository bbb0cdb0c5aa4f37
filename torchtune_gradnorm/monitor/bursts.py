"""Spikes come in bursts, and a burst is one incident."""

from collections.abc import Mapping
from typing import Any

from torchtune_gradnorm.records.incident import Incident

_CALM_STEPS = 10  # So many end a burst.


class Bursts:
    """The guards still act on every step of one."""

    def __init__(self) -> None:
        self._latest: dict[str, int] = {}  # The step of each kind's.

    def is_news(self, incident: Incident) -> bool:
        """A sample at fault always is, and so is each gradient that is not finite."""
        latest, self._latest[incident.kind] = self._latest.get(incident.kind), incident.step
        goes_on = latest is not None and incident.step - latest <= _CALM_STEPS
        return not goes_on or bool(incident.culprit) or incident.kind == "nonfinite"

    def state_dict(self) -> dict[str, Any]:
        return {"bursts": dict(self._latest)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._latest = dict(state.get("bursts", {}))
