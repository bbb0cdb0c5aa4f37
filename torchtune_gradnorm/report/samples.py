"""The most suspect rows of a run, with their places and their text."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torchtune_gradnorm.analysis.samples import Ranking, Suspect
from torchtune_gradnorm.data_files import row_texts
from torchtune_gradnorm.errors import RecordsError
from torchtune_gradnorm.records.format import size_and_checksum
from torchtune_gradnorm.records.reader import find_runs
from torchtune_gradnorm.records.samples import Place, SampleStore

TEXT_LENGTH = 200


class SuspectRow(NamedTuple):
    suspect: Suspect
    place: Place | None
    text: str | None

    @property
    def excerpt(self) -> str | None:
        """Its start and its end, since the answer comes last."""
        text, half = self.text and " ".join(self.text.split()), TEXT_LENGTH // 2
        return f"{text[:half]} ... {text[-half:]}" if text and len(text) > TEXT_LENGTH else text


def suspect_rows(store: SampleStore, top: int, *, with_text: bool) -> list[SuspectRow]:
    suspects = Ranking(store.read()).top(top)
    places = store.places([suspect.index for suspect in suspects])
    texts = _texts(places) if with_text else {}
    return [SuspectRow(s, places.get(s.index), texts.get(s.index)) for s in suspects]


def _texts(places: dict[int, Place]) -> dict[int, str | None]:
    """From the files that are as they were in training. In an edited one the rows have moved."""
    texts: dict[int, str | None] = {}
    for path in {place.path for place in places.values()}:
        own = {index: place for index, place in places.items() if place.path == path}
        if path.is_file() and size_and_checksum(path) == next(iter(own.values())).digest:
            rows = [(place.position, place.line) for place in own.values()]
            texts.update(zip(own, row_texts(path, rows), strict=True))
    return texts


def sample_lines(path: Path, top: int, *, as_json: bool) -> list[str]:
    """What `gradnorm samples` prints."""
    store = SampleStore.beside(find_runs(path)[-1])
    if not store.exists():
        raise RecordsError(
            f"The latest run in {path} has stored no sample's loss: train with a recipe or with "
            "attach(trainer), and leave log_sample_losses=True."
        )
    rows = suspect_rows(store, top, with_text=True)
    return [json.dumps(list(map(_as_json, rows)))] if as_json else _as_table(rows)


def _as_json(row: SuspectRow) -> dict[str, Any]:
    numbers = {k: v if math.isfinite(v) else None for k, v in vars(row.suspect).items()}
    return numbers | {
        "far_out": row.suspect.is_far_out,
        "file": row.place and str(row.place.path),
        "line": row.place and row.place.line,
        "text": row.text,
    }


def _as_table(rows: Sequence[SuspectRow]) -> list[str]:
    lines = ["   Score     Index    Step    Loss   Usual  Largest  Targets"]
    for row in rows:
        s, place = row.suspect, row.place
        lines.append(
            f"{s.score:7.1f}{'*' if s.is_far_out else ' '}{s.index:10}{s.step:8}{s.loss:8.3g}"
            f"{s.usual_loss:8.3g}{s.max_loss:9.3g}{s.targets:9}"
            + (f"  {place.path}:{place.line}" if place else "")
        )
        lines += [f"         {row.excerpt}"] if row.text else []
    far_out = any(row.suspect.is_far_out for row in rows)
    lines.append("* Far out: read these rows." if far_out else "No row stands far out.")
    if changed := {str(row.place.path) for row in rows if row.place and row.text is None}:
        lines.append(f"No text is shown from {', '.join(sorted(changed))}: it is gone or changed.")
    return lines
