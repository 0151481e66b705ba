import os
import subprocess
import sys
from pathlib import Path

import pytest

from lab.runs import results
from orderless.lab.script import run_script

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"


def test_parameters_replace_the_defaults(tmp_path, capsys):
    source = tmp_path / "toy.py"
    source.write_text('# %% tags=["parameters"]\na = 1\nb = 2\n\n# %%\nprint(a, b)\n')
    run_script(source, {"b": "two"})
    assert capsys.readouterr().out == "1 two\n"
    with pytest.raises(ValueError, match="no parameter c, only a, b"):
        run_script(source, {"c": 3})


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
