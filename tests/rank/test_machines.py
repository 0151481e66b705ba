"""Installs and processors less kind than a developer's."""

import io
import os
import shutil
import subprocess
import sys
import sysconfig
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import onnxruntime
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import orderless
from orderless.rank.kernels import operator
from orderless.rank.kernels.cpu import launch, simd
from orderless.rank.kernels.toolchain import triton_can_launch

POOL = """import torch, orderless
print(orderless.KthMaxPool1d(2, k=2)(torch.tensor([[3.0, 5]]).{}).item())"""


def pooled(conversion="float()", **variables):
    kept = {k: v for k, v in os.environ.items() if k not in ("NUMBA_CACHE_DIR", "XDG_CACHE_HOME")}
    command = [sys.executable, "-c", POOL.format(conversion)]
    return subprocess.run(
        command,
        env=kept | {k: str(v) for k, v in variables.items()},
        capture_output=True,
        text=True,
    )


@pytest.mark.slow
def test_with_nowhere_to_cache(tmp_path):
    shutil.copytree(
        Path(orderless.__file__).parent, tmp_path / "orderless", ignore=lambda *_: ["__pycache__"]
    )
    for blocked in (tmp_path / "orderless/rank/kernels/cpu/__pycache__", tmp_path / "home"):
        blocked.touch()  # root ignores permissions, but cannot make a folder where a file is
    assert pooled(PYTHONPATH=tmp_path, HOME=tmp_path / "home").stdout == "3.0\n"


@pytest.mark.slow
def test_half_precision_without_f16c_and_then_a_damaged_cache(tmp_path):
    machine = {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": tmp_path}
    assert pooled("half()", **machine).stdout == "3.0\n"
    for index in tmp_path.rglob("*.nbi"):
        index.write_bytes(b"")
    assert f"delete the folder {tmp_path}" in pooled("half()", **machine).stderr


@pytest.mark.slow
def test_a_vector_is_as_wide_as_the_registers_that_numba_compiles_for():
    command = [sys.executable, "-c", f"from {simd.__name__} import LANES; print(LANES)"]
    for features, lanes in {"+avx2": 8, "+avx2,+avx512f": 16}.items():
        machine = os.environ | {"NUMBA_CPU_FEATURES": features}
        assert int(subprocess.check_output(command, env=machine)) == lanes


def test_widened_half_precision_has_the_same_gradients(monkeypatch):
    pool, x = orderless.SortedPool2d(3, 2), torch.randn(2, 3, 6, 6).half().requires_grad_()
    expected = torch.autograd.grad(pool(x).square().sum(), [x, pool.logits])
    monkeypatch.setattr(launch, "CONVERTS_HALF", False)
    assert_close(torch.autograd.grad(pool(x).square().sum(), [x, pool.logits]), expected)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "head",
    [None, {}, {"alpha": None}, {"dim": 16}, {"dim": 16, "norm": "root-after-sketch"}],
    ids=str,
)
def test_torchscripts_tracer_and_its_exporter(head):
    net = (
        orderless.SortedPool2d(3, 3)
        if head is None
        else orderless.AlphaNet(nn.Conv2d(3, 4, 4, 4), 4, 2, **head)
    )
    example, x = torch.rand(2, 2, 3, 12, 12)
    assert_close(torch.jit.trace(net.eval(), example)(x), net(x))
    torch.onnx.export(net, (example,), file := io.BytesIO(), dynamo=False, input_names=["x"])
    (exported,) = onnxruntime.InferenceSession(file.getvalue()).run(None, {"x": x.numpy()})
    assert_close(torch.from_numpy(exported), net(x), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("missing", ["a C compiler", "Python's headers"])
def test_without_tritons_tools_a_gpu_gets_the_reference_and_one_warning(
    missing, monkeypatch, tmp_path
):
    monkeypatch.setattr(operator, "HAS_TRITON", True)
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: tmp_path)
    on_gpu = SimpleNamespace(is_cpu=False, is_cuda=True, dtype=torch.float32)

    def uses_triton(compiler, header):
        monkeypatch.setenv("CC", sys.executable if compiler else "no-such-compiler")
        (tmp_path / "Python.h").touch() if header else (tmp_path / "Python.h").unlink()
        monkeypatch.setattr(operator, "triton_can_launch", cache(triton_can_launch.__wrapped__))
        return [operator.has_kernel(on_gpu, 4) for _ in range(2)]

    assert uses_triton(True, True) == [True, True]
    with pytest.warns(UserWarning, match=f"Triton needs {missing}") as warned:
        assert uses_triton("compiler" not in missing, "headers" not in missing) == [False, False]
    assert len(warned) == 1
