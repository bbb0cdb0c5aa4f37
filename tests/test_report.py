import json

import pytest

from torchtune_gradnorm.cli import main
from torchtune_gradnorm.records.writer import RecordWriter


def write(folder, steps, incidents=(), **settings):
    writer = RecordWriter(folder, "run")
    writer.write("start", 0, settings)
    for step, metrics in enumerate(steps, start=1):
        writer.write("metrics", step, metrics)
    for incident in incidents:
        writer.write("incident", incident["step"], incident)
    return writer.path


@pytest.fixture
def report(capsys):
    def run(*paths):
        main(["report", *map(str, paths)])
        return capsys.readouterr().out

    return run


def test_the_last_known_noise_scale_is_given_with_its_step(tmp_path, report):
    faint = {"noise_scale/rel_error": 0.1, "samples_per_step": 4}
    write(tmp_path, [faint | {"noise_scale/samples": 80}] * 9 + [faint] * 3)
    printed = report(tmp_path)
    assert "Up to step 9, the batch is below the noise scale" in printed
    assert "can no longer be told from zero" in printed
    write(tmp_path / "faint", [faint] * 3)
    assert "no noise scale yet" in report(tmp_path / "faint")


def test_clipping_advice(tmp_path, report):
    write(tmp_path, [{"grad_norm": 1.0 + step % 100} for step in range(1000)], clip_grad_norm=75)
    printed = report(tmp_path)
    assert "Try clip_grad_norm=95." in printed
    assert "The present limit, 75, clips 25% of the 1,000 logged steps" in printed


def test_a_short_run_gets_no_advice_and_the_flags_that_would_give_some(tmp_path, report):
    write(tmp_path, [{"loss": 1.0, "grad_norm": None}] * 3)
    printed = report(tmp_path)
    assert "Too few steps" in printed
    for flag in ("log_noise_scale=True", "log_layer_norms=True", "log_optimizer_metrics=True"):
        assert flag in printed
        assert flag in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("scale", "words"),
    [(80, "is below"), (2, "is above"), (9, "keep your batch size")],
)
def test_batch_size_advice(tmp_path, report, scale, words):
    noise = {"noise_scale/rel_error": 0.1, "samples_per_step": 8}
    write(tmp_path, [noise | {"noise_scale/samples": value} for value in (5, scale)])
    assert words in report(tmp_path)


def test_odd_layers_and_lost_updates(tmp_path, report):
    def norms(t):
        layers = {f"layers.{n}.w": 1.0 for n in range(6)} | {"lora_a": 1e-4 * t, "dead": 0.0}
        layers |= {"layers.1.w": 0.8**t, "layers.4.w": 1.08**t, "layers.5.w": 1e-5}
        return {f"l2_norm/grad/{name}": norm for name, norm in layers.items()}

    write(tmp_path, [norms(t) | {"update_lost_fraction": 0.8} for t in range(50)], dtype="bf16")
    printed = report(tmp_path)
    assert [line.split(":")[0].strip() for line in printed.splitlines() if line[:4] == "    "] == [
        "layers.1.w vanishes", "layers.4.w explodes", "layers.5.w vanishes", "dead vanishes",
    ]  # fmt: skip
    assert "80.0% of the trained weights" in printed


def test_records_of_a_running_resumed_or_resaved_run(tmp_path, report):
    file = write(tmp_path, [{"loss": 5.0}, {"loss": 4.0}, {"loss": 3.0}])
    RecordWriter(tmp_path, "run").write("start", 1, {})
    RecordWriter(tmp_path, "run").write("metrics", 2, {"loss": 2.0})
    clean = report(tmp_path)
    assert "2 steps, loss 5 at first and 2 at last" in clean
    file.write_bytes(
        b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n\r\n") + b'{"format":1,'
    )
    assert report(tmp_path) == clean


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "holds no gradnorm/"),
        ("", "no logged step"),
        (json.dumps({"format": 2}) + "\n", "upgrade torchtune-gradnorm"),
        ('{"question": "?"}\n', "no format version"),
        ("oops\n", "line 1"),
        ('{"format": 1}\n', "damaged"),
    ],
)
def test_clear_messages(tmp_path, report, content, words):
    if content is not None:
        RecordWriter(tmp_path, "run").path.write_text(content)
    with pytest.raises(SystemExit, match=words):
        report(tmp_path)
    with pytest.raises(SystemExit, match="does not exist"):
        report(tmp_path / "absent")
