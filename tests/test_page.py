"""The page, used in Chromium with no network."""

import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from playwright.sync_api import expect, sync_playwright
from test_hf import run_trainer
from torch import nn

from torchtune_gradnorm import GradMonitor, Mean
from torchtune_gradnorm.analysis.verdict import verdict_on
from torchtune_gradnorm.records.history import History, Series
from torchtune_gradnorm.records.verdict import Verdict
from torchtune_gradnorm.records.writer import RecordWriter
from torchtune_gradnorm.report import write_report
from torchtune_gradnorm.report.labels import run_labels
from torchtune_gradnorm.report.thinning import thin_line, thin_map

from ranks import launch
from runs import COSINE, EVERYTHING, LORA, TIED, data, random_start, stored, train

HOSTILE = "</script><img src=x onerror=alert(1)><b>{{ 1 }}\x1b[31m"
SHOWN = HOSTILE.replace("\x1b", "\\x1b")
PHONE = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}
STEPS = 24
LAYER = "l2_norm/grad/"


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    """Folders whose names differ only at the end, as those of a sweep do."""
    root = tmp_path_factory.mktemp("a_sweep_with_a_long_name")
    folders = {name: root / f"llama_tiny_sweep_{name}" for name in ("full", "lora", "trainer")}
    common = EVERYTHING | {"log_grad_norm": True, "dataset": data(4 * STEPS)}
    train(folders["full"], lr_scheduler=COSINE, clip_grad_norm=1.0, **common)
    lora = {"model": LORA, "checkpointer": random_start(TIED), "overrides": ["optimizer.lr=0.02"]}
    train(folders["lora"], "lora_finetune", **lora, **common)
    launch(0, troubled_trainer, folders["trainer"])
    return folders


def troubled_trainer(folder):
    run_trainer(folder, lora=True, max_steps=STEPS, bad={20: math.nan})


@pytest.fixture(params=["full", "lora", "trainer"])
def folder(request, real):
    return real[request.param]


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def open_page(browser):
    """Whatever a test does on a page, there must be no error and no request."""
    problems, contexts = [], []

    def open_(*folders, **options):
        write_report(folders)
        url = (folders[0] / ("report.html" if len(folders) == 1 else "comparison.html")).as_uri()
        contexts.append(browser.new_context(offline=True, **options))
        page = contexts[-1].new_page()
        page.set_default_timeout(10_000)
        page.on("console", lambda line: line.type == "error" and problems.append(line.text))
        page.on("request", lambda request: request.url != url and problems.append(request.url))
        for event in ("pageerror", "dialog", "popup"):
            page.on(event, lambda what: problems.append(what))
        page.goto(url)
        return page

    yield open_
    for context in contexts:
        context.close()
    assert problems == []


def write(folder, steps, incidents=(), **settings):
    writer = RecordWriter(folder, "run")
    writer.write("start", 0, settings)
    for step, metrics in enumerate(steps, start=1):
        writer.write("metrics", step, metrics)
    for step, kind, *changes in incidents:
        incident = {"step": step, "kind": kind, "action": "skip", "norm": 9.0, "baseline": 1.0}
        writer.write("incident", step, incident | {"parameters": {}} | dict(*changes))
    return folder


def plant(monkeypatch, **verdicts):
    """The page shows whatever `verdict_on` says. Its rules are tested elsewhere."""
    monkeypatch.setattr(
        "torchtune_gradnorm.report.runs.verdict_on",
        lambda run: verdicts[run.file.parent.parent.name],
    )


def logged(folder, key):
    records = stored(folder)
    pairs = zip(records.steps, records.metrics, strict=True)
    return {step: metrics[key] for step, metrics in pairs if metrics.get(key) is not None}


def read(page, plot, *keys):
    """The lines that a plot's readout has after `keys`."""
    page.focus(f"#{plot} [role=application]")
    for key in keys:
        page.keyboard.press(key)
    return page.inner_text(f"#{plot} .readout").splitlines()


def number(line):
    return pytest.approx(float(line.split()[-1]), rel=1e-3)


def shown_range(page):
    return [int(page.input_value(f"#range [name={name}]")) for name in ("first", "last")]


def ticks(page, plot, axis):
    labels = page.locator(f"#{plot} .{axis}-tick").all_text_contents()
    return [float(label.replace(",", "")) for label in labels]


def table(page, selector):
    rows = page.locator(f"{selector} tbody tr").evaluate_all(
        "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))"
    )
    return {name: cells for name, *cells in rows}


def box(page, selector):
    page.locator(selector).first.scroll_into_view_if_needed()
    found = page.locator(selector).first.bounding_box()
    return found["x"], found["y"], found["width"], found["height"]


def test_the_page_and_the_terminal_open_with_the_verdict(folder, open_page):
    history = History.load(folder)
    verdict, page = verdict_on(history), open_page(folder)
    assert page.inner_text("main").startswith(f"Verdict: {verdict.name}")
    assert history.summary in page.inner_text(".verdict")
    assert write_report([folder])[:2] == [
        f"{folder}: {history.summary}",
        f"  Verdict: {verdict.describe()}",
    ]


def test_trouble_is_explained_and_marked_where_it_began(tmp_path, open_page, monkeypatch):
    words = {"evidence": "The loss rose.", "cause": "The rate is high.", "fix": "optimizer.lr=0.1"}
    plant(monkeypatch, bad=Verdict(name="diverged", step=20, **words))
    metrics = [{"loss": 1.0, "grad_norm": 1.0}] * 50
    page = open_page(write(tmp_path / "bad", metrics, planned_steps=80))
    assert page.inner_text("h1") == "Verdict: diverged, from step 20"
    for text in (*words.values(), "unfinished, 50 of 80 steps"):
        assert text in page.inner_text(".verdict.alarming")
    for plot in ("loss", "norm"):
        tick = page.locator(f"#{plot} .x-tick", has_text="20").get_attribute("x")
        assert page.get_attribute(f"#{plot} .trouble line", "x1") == tick


def test_comparing_real_runs(real, open_page):
    folders = [folder for folder in real.values() if folder.exists()]
    write_report(folders[:1])
    own_page = (folders[0] / "report.html").read_bytes()
    page = open_page(*folders)
    assert (folders[0] / "report.html").read_bytes() == own_page

    rows = table(page, "#comparison")
    verdicts = [verdict_on(History.load(folder)).name for folder in folders]
    assert [cell.split(",")[0] for cell in rows["Verdict"]] == verdicts
    assert rows["optimizer.lr"][:2] == ["0.001", "0.02"]
    assert rows["clip_grad_norm"][:2] == ["1", "null"]
    assert "log_layer_norms" not in rows  # It is the same in all.

    _, *rates = read(page, "lr", "Home", "ArrowRight", "ArrowRight", "ArrowRight")
    for folder, line in zip(folders, rates, strict=True):
        assert line.startswith(f"{folder.name}: lr ")
        assert logged(folder, "lr")[4] == number(line)


def test_one_run_hides_nothing_of_another(tmp_path, open_page):
    def run(name, losses, peak):
        layer = [1.0] * 29 + [peak]
        metrics = [{"loss": a, f"{LAYER}w": b} for a, b in zip(losses, layer, strict=True)]
        return write(tmp_path / name, metrics, [(9, "spike")])

    page = open_page(
        run("calm", np.geomspace(5, 0.2, 30), 2.0), run("wild", np.geomspace(5, 648, 30), 1e3)
    )
    assert box(page, "#loss .line.solid.run-0")[3] > box(page, "#loss .plot")[3] / 4
    first, second = (mark.bounding_box() for mark in page.locator("#loss .mark").all())
    assert second["y"] - first["y"] >= 12
    assert read(page, "loss", "n")[-2:] == ["calm: ▲ spike", "wild: ▲ spike"]

    calm, wild = page.locator("canvas").evaluate_all(
        """strips => strips.map(strip => [strip.width / 2, strip.width - 1].map(
            x => [...strip.getContext("2d").getImageData(x, 0, 1, 1).data]))"""
    )
    assert calm[0] == wild[0]  # A norm of 1 in both,
    assert calm[1] != wild[1]  # and each run's largest.

    page.locator("#loss").get_by_label("wild: loss").uncheck()
    assert max(ticks(page, "loss", "y")) <= 5


def test_finding_the_largest_layer_and_following_another(folder, open_page):
    keys = [key for key in stored(folder).metrics[0] if key.startswith(LAYER)]
    norms = {key.removeprefix(LAYER): logged(folder, key) for key in keys}
    norms.pop("global", None)
    page = open_page(folder)

    rows = table(page, ".ranking")
    assert list(rows) == sorted(norms, key=lambda name: -np.median(list(norms[name].values())))
    for name, (_, largest, step, _) in rows.items():
        assert max(norms[name].values()) == norms[name][int(step)] == number(largest)
    page.get_by_role("button", name="Last").click()
    assert list(table(page, ".ranking")) == sorted(norms, key=lambda name: -norms[name][STEPS])

    smallest = list(rows)[-1]
    page.get_by_role("button", name=smallest, exact=True).click()
    expect(page.locator("#layer .plot")).to_be_in_viewport()
    step, line = read(page, "layer", "End", "ArrowLeft")
    assert (step, number(line)) == (f"Step {STEPS - 1}", norms[smallest][STEPS - 1])


def test_a_long_heat_map_labels_every_row_and_gives_a_peak_its_own_step(tmp_path, open_page):
    names = [f"layers.{n}.attn.weight" for n in range(146)]
    metrics = [{LAYER + name: 0.21 for name in names} for _ in range(1200)]
    metrics[601][LAYER + names[100]] = 6.0
    page = open_page(write(tmp_path, metrics))
    assert page.locator(".heat-row:has(canvas)").all_inner_texts() == [
        name.removeprefix("layers.") for name in names
    ]
    x, y, width, height = box(page, ".heat-row:nth-child(101) canvas")
    page.mouse.move(x + width * 601.5 / 1200, y + height / 2)
    assert page.inner_text(".layers .readout") == (
        f"{names[100]}: 6 at step 602, the largest of steps 601 to 603"
    )
    assert read(page, "layers-0", "ArrowRight")[0].startswith(f"{names[100]}: 0.21 at step 604")
    read(page, "layers-0", "Enter")
    assert read(page, "layer", "ArrowLeft") == ["Step 602", "norm (peaks) 6"]


def test_plots_zoom_together_and_keep_their_labels(folder, open_page):
    page = open_page(folder)
    x, y, width, height = box(page, "#norm .plot")
    page.mouse.move(x + 0.3 * width, y + height / 2)
    page.mouse.down()
    page.mouse.move(x + 0.4 * width, y + height / 2)
    page.mouse.up()
    first, last = shown_range(page)
    assert 0 < first < last <= first + 4
    for plot in ("loss", "norm", "lr", "ratio", "layer", "layers-0"):
        assert ticks(page, plot, "x") == list(range(first, last + 1))
        assert plot == "layers-0" or len(set(ticks(page, plot, "y"))) >= 2
    page.dblclick("#norm .plot")
    assert shown_range(page) == [0, STEPS]


def test_no_control_leaves_the_machine(folder, open_page):
    page = open_page(folder)
    assert page.locator("[href]:not([href^='data:']), [src], [action]").count() == 0
    url, controls = page.url, page.locator("button, [type=checkbox]")
    assert controls.evaluate_all("all => all.map(control => control.click()).length") > 10
    assert page.url == url  # `open_page` fails on any request.


def test_on_a_phone(folder, open_page):
    page = open_page(folder, **PHONE)
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    clipped = "all => all.filter(e => e.scrollWidth > e.clientWidth + 1).map(e => e.outerHTML)"
    assert page.locator(".verdict, .finding, .legend, .scroller").evaluate_all(clipped) == []
    legend, plot = (page.locator(f"#norm .{part}").bounding_box() for part in ("legend", "plot"))
    assert legend["y"] + legend["height"] <= plot["y"]

    x, y, width, height = box(page, "#norm .plot")
    page.touchscreen.tap(x + width - 9, y + height / 2)
    step, line, *_ = page.inner_text("#norm .readout").splitlines()
    assert (step, number(line)) == (f"Step {STEPS}", logged(folder, "grad_norm")[STEPS])

    scrolled, finger = page.evaluate("scrollY"), page.context.new_cdp_session(page)
    for move in range(8):
        point = {"x": x + 100 + 8 * move, "y": y + height - 20 - 20 * move}
        kind = "touchMove" if move else "touchStart"
        finger.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [point]})
    finger.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    assert page.evaluate("scrollY") > scrolled
    assert shown_range(page) == [0, STEPS]


def test_a_long_incident_is_whole_on_a_phone_and_plots_follow_the_width(tmp_path, open_page):
    incident = (2, "spike", {"parameters": {"w" * 300: 1.0}})
    page = open_page(write(tmp_path, [{"loss": 1.0}] * 3, [incident]))
    page.set_viewport_size(PHONE["viewport"])
    expect(page.locator("#loss .grid").first).to_have_attribute("x2", "350")
    page.locator(".finding li").scroll_into_view_if_needed()
    expect(page.locator(".finding li")).to_be_in_viewport(ratio=0.99)


def luminance(colour):
    channels = np.array(colour.removeprefix("rgb(").removesuffix(")").split(","), dtype=float)
    return (channels / 255) ** 2.2 @ [0.2126, 0.7152, 0.0722]


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_text_and_lines_stand_out_in_both_schemes(real, open_page, scheme):
    page = open_page(real["full"], real["lora"], color_scheme=scheme)

    def painted(selector, attribute):
        script = "(element, attribute) => getComputedStyle(element)[attribute]"
        return luminance(page.locator(selector).first.evaluate(script, attribute)) + 0.05

    ground = painted("body", "backgroundColor")
    assert (ground < 0.1) == (scheme == "dark")
    parts = {"h2": "color", "#help": "color", ".y-tick": "fill", ".line.run-0": "stroke"}
    for selector, attribute in (parts | {".line.run-1": "stroke"}).items():
        ink = painted(selector, attribute)
        assert max(ink / ground, ground / ink) > 4, selector


def test_by_keyboard_alone(folder, open_page):
    page = open_page(folder)

    def tab_to(selector):
        for _ in range(40):
            page.keyboard.press("Tab")
            if page.locator(f"{selector}:focus").count():
                return
        pytest.fail(f"Tab does not reach {selector}")

    tab_to("#loss .plot")
    step, line = read(page, "loss", "ArrowRight", "ArrowRight")
    assert (step, number(line)) == ("Step 2", logged(folder, "loss")[2])
    page.keyboard.press("+")
    assert shown_range(page)[1] < STEPS
    page.keyboard.press("0")
    assert shown_range(page) == [0, STEPS]

    tab_to(".ranking tbody button")
    page.keyboard.press("ArrowDown")
    page.keyboard.press("Enter")
    assert page.input_value("#layer select") == list(table(page, ".ranking"))[1]
    page.keyboard.press("Tab")
    expect(page.locator(".heat-map")).to_be_focused()
    [line] = read(page, "layers-0", "ArrowDown", "End")
    name, value = line.removesuffix(f" at step {STEPS}").split(": ")
    assert logged(folder, LAYER + name)[STEPS] == number(value)


def test_activations_and_every_kind_of_incident(tmp_path, open_page):
    metrics = [{"loss": math.nan if step == 3 else 1.0, "grad_norm": 1.0} for step in range(1, 9)]
    page = open_page(write(tmp_path / "plain", metrics))
    assert page.locator("#logit, #log-z, #layer").count() == 0

    metrics[-1] |= {"activations/attention_logit_max": 41.5, "activations/log_z": -2.5}
    kinds = ["spike", "nonfinite", "loss", "constructor"]
    page = open_page(write(tmp_path / "all", metrics, [*enumerate(kinds, 1), (12, "rollback")]))
    assert len(set(page.locator("#loss .mark").all_text_contents())) == 5
    assert [read(page, "loss", "n")[1:] for _ in range(5)] == [
        ["loss 1", "▲ spike"],
        ["loss 1", "✕ gradient not finite"],
        ["loss not finite", "■ loss not finite"],
        ["loss 1", "◆ constructor"],
        ["loss 1 at step 8", "◀ rollback"],
    ]
    assert read(page, "logit", "ArrowLeft") == ["Step 8", "attention_logit_max 41.5"]
    assert read(page, "log-z", "End", "ArrowLeft") == ["Step 8", "log_z -2.5"]


@pytest.mark.parametrize("values", [[math.nan] * 3, [0.0] * 3, [2.0], [1e-45, 0.0, 1e300]])
def test_runs_with_little_to_draw(tmp_path, open_page, values):
    keys = ("loss", "grad_norm", "lr", f"{LAYER}w")
    page = open_page(write(tmp_path, [dict.fromkeys(keys, value) for value in values]))
    for plot in ("loss", "norm", "lr", "layer"):
        assert read(page, plot, "+", "0", "End")[0] == f"Step {len(values)}"
        assert len(ticks(page, plot, "y")) >= 2


def plain_loop(folder):
    model = nn.ModuleDict({HOSTILE: nn.Linear(4, 1)})
    optimizer = torch.optim.AdamW(model.parameters())
    everything = EVERYTHING | {"log_noise_scale": True}
    monitor = GradMonitor(model, optimizer, output_dir=folder, on_grad_spike="skip", **everything)
    for step in range(1, 61):
        for batch in torch.randn(2, 8, 4):
            loss = (model[HOSTILE](batch) - 3).square().sum() * {40: 100, 50: math.nan}.get(step, 1)
            (loss / 16).backward()
            monitor.add_micro_batch(8)
        monitor.step({"loss": Mean(loss, 8)})
        optimizer.zero_grad()


def test_a_users_text_stays_text(tmp_path, open_page, monkeypatch):
    plain_loop(tmp_path / "plain")
    incidents = [(2, "spike", {"parameters": {HOSTILE: 1.0}}), (3, HOSTILE)]
    other = write(tmp_path / "<i>other", [{"loss": 1.0}] * 3, incidents, **{HOSTILE: {"k": "<b>"}})
    verdict = Verdict(name="failed", evidence=HOSTILE, cause=HOSTILE, fix=HOSTILE)
    plant(monkeypatch, **{"plain": verdict, "<i>other": verdict})
    page = open_page(tmp_path / "plain", other)

    assert page.inner_text(".verdict").count(SHOWN) == 3
    assert table(page, "#comparison")[f"{SHOWN}.k"] == ["not recorded", "<b>"]
    assert SHOWN in page.locator(".findings").last.text_content()
    assert f"{SHOWN}.weight" in table(page, ".ranking")
    assert read(page, "loss", "n", "n")[-1] == f"<i>other: ◆ {SHOWN}"
    assert read(page, "layers-0", "Home")[0].startswith(f"{SHOWN}.")
    assert read(page, "noise", "End")[-1] == "plain: batch 16"
    assert page.locator("img, b, i").count() == 0


def test_labels_tell_runs_apart():
    assert run_labels([Path("/x/a/out"), Path("/x/b/out")]) == ["a/out", "b/out"]
    assert run_labels([Path("/x/a"), Path("/x/b/../a")]) == ["a (1)", "a (2)"]
    assert run_labels([Path()]) == [Path.cwd().name]


@given(st.sets(st.integers(0, 29_999), min_size=1, max_size=8))
def test_thinning_drops_no_spike(spikes):
    values = np.random.default_rng(0).lognormal(0, 0.1, 30_000)
    spikes = {*spikes, min(spikes) ^ 1}  # Two that share a bucket.
    values[list(spikes)] *= 10
    series = Series(np.arange(30_000), values)
    kept = thin_line(series).steps
    assert spikes <= set(kept)
    assert len(kept) < 4000
    peaks = thin_map(Series(series.steps, values[:, None]))
    assert peaks.values.max() == values.max()
    assert (values[peaks.steps] == peaks.values).all()
