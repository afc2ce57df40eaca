"""Each example learns, which it can only do if its inputs and labels arrive together."""

import runpy
from pathlib import Path

import pytest
import torch


def example(name):
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"))["main"]


@pytest.fixture(autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def test_speech():
    errors = example("speech")([])
    assert errors[0] > 0.8 and errors[-1] < 0.2


def test_video_clips():
    accuracies = example("video_clips")([])
    assert accuracies[0] < 0.6 and accuracies[-1] > 0.8


def test_graph_minibatches():
    # A node's own features alone give about 55%.
    assert example("graph_minibatches")(["--nodes", "4000", "--batch-size", "128"])[-1] > 0.85
