"""The monitor-only build."""

import subprocess
import sys
import zipfile
from importlib.metadata import Distribution, distribution

from packaging.requirements import Requirement
from packaging.version import Version

from runs import ROOT

# A module that is None in `sys.modules` cannot be imported.
PROGRAM = """
import sys
sys.modules.update(dict.fromkeys(sys.argv[1:]))
import torch, torchtune_gradnorm.cli.attach
from torchtune_gradnorm import GradMonitor, cli

model = torch.nn.Linear(2, 1)
monitor = GradMonitor(model, torch.optim.AdamW(model.parameters()), output_dir="run")
model(torch.ones(2)).backward()
print(cli.__file__, monitor.step({"loss": 1})["grad_norm"] ** 2)
cli.main(["report", "run"])
"""


def test_the_wheel_has_no_hook_and_needs_none_of_the_recipes_packages(tmp_path):
    build = [sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT / "monitor-only"]
    subprocess.run(build, cwd=tmp_path, check=True)
    [wheel] = tmp_path.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(site := tmp_path / "site")
    [info] = site.glob("*.dist-info")
    assert {path.name for path in site.iterdir()} == {info.name, "torchtune_gradnorm"}

    light, whole = Distribution.at(info), distribution("torchtune-gradnorm")
    assert (light.name, Version(light.version).public) == (whole.name, whole.version)
    assert light.entry_points["gradnorm"].value == whole.entry_points["gradnorm"].value
    needed, all_needed = (
        {r for r in map(Requirement, d.requires) if not r.marker} for d in (light, whole)
    )
    assert {r.name for r in needed} == {"torch", "numpy", "jinja2"} and needed < all_needed

    absent = {r.name for r in all_needed - needed} - {"filelock"}  # torch needs that one.
    run = subprocess.run(
        [sys.executable, "-c", PROGRAM, *absent], cwd=tmp_path, env={"PYTHONPATH": site},
        text=True, stdout=subprocess.PIPE, check=True,
    )  # fmt: skip
    source, squared_norm = run.stdout.split()[:2]
    assert source.startswith(str(site)) and round(float(squared_norm), 6) == 3
    assert (tmp_path / "run/report.html").is_file()
