import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from lab.runs import results
from orderless.lab.script import run_script

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"
WHERE_IS_LAB = """# %% tags=["parameters"]
# %%
from dataclasses import dataclass
import lab

@dataclass(frozen=True)
class Run:
    seed: int = 0

study = lab.study.Study("toy", "standard", "cpu", False, "local")
rows = lab.sweep.sweep(study, "main", [Run()], str, lambda *_: [{"file": lab.__file__}])
print(rows.file[0])
"""


def test_parameters_replace_the_defaults(tmp_path, capsys):
    source = tmp_path / "toy.py"
    source.write_text('# %% tags=["parameters"]\na = 1\nb = 2\n\n# %%\nprint(a, b)\n')
    run_script(source, {"b": "two"})
    assert capsys.readouterr().out == "1 two\n"
    with pytest.raises(ValueError, match="no parameter c, only a, b"):
        run_script(source, {"c": 3})


@pytest.mark.slow
def test_lab_is_found_beside_the_script_and_by_its_workers(checkout):
    """As when orderless comes from a wheel: -S leaves out the editable install's paths."""
    shutil.copytree(NOTEBOOKS / "lab", checkout / "notebooks/lab")
    (checkout / "notebooks/toy.py").write_text(WHERE_IS_LAB)
    folders = [folder for folder in sys.path if Path(folder) != NOTEBOOKS]
    command = [sys.executable, "-S", "-m", "orderless.lab.script", "notebooks/toy.py"]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(folders)}
    printed = subprocess.check_output(command, text=True, env=variables)
    assert printed.splitlines()[-1] == str(checkout / "notebooks/lab/__init__.py")


@pytest.mark.slow
def test_two_processes_agree_on_the_hashes_and_on_alpha(checkout):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    loopback = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    notebook = [NOTEBOOKS / "11_from_scratch.py", "profile=quick", "device=cpu"]
    command = [*torchrun, *loopback, "--local-addr", "127.0.0.1", "-m", "orderless.lab.script"]
    interface = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    done = subprocess.run(
        [*command, *notebook], capture_output=True, text=True, env=os.environ | interface
    )
    assert done.returncode == 0, done.stderr
    records = results.read_file(checkout / "build/quick/results/11_from_scratch/main.jsonl")
    last = {record["config"]["method"]: record["rows"][-1] for record in records}
    assert len(records) == len(last) == 3
    first_alpha, second_alpha = last["α-pooling"]["alphas"]
    first_hashes, second_hashes = last["α-pooling"]["hashes"]
    assert first_alpha == second_alpha != 1.5
    assert first_hashes == second_hashes
