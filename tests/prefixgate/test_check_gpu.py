import pytest
import torch

from prefixgate.cli import main

pytest.importorskip("triton")

from worker.runners.torch.gpu import batch

torch.set_num_threads(1)  # On tensors this small, threads only wait for each other.


def test_the_tiny_shape_passes_and_is_timed(capsys):
    assert main(["check-gpu", "--shape=tiny"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert sum(line.endswith("  ok") for line in lines) == 5
    assert not any(line.startswith("graphs") for line in lines)
    assert sum("greedy" in line for line in lines) == 2
    timed = [line.split()[0] for line in lines if line.endswith("%")]
    assert timed == ["prefixgate", "prefixgate", "transformers,"]


def test_a_wrong_kernel_fails_every_check(capsys, monkeypatch):
    monkeypatch.setattr(batch.KernelBatch, "read", lambda self, layer, query, *_: query)
    assert main(["check-gpu", "--shape=tiny"]) == 1
    output = capsys.readouterr()
    assert output.out.count("FAILED") == 4
    assert "disagrees" in output.err


def test_without_a_gpu_it_says_so_in_one_line(capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["check-gpu"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "no CUDA GPU" in line
