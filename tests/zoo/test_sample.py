"""A few of the zoo's architectures. `python -m tests.zoo` runs them all."""

import random

import pytest

import parakit as pk
from tests.zoo import models
from tests.zoo.running import run_type, verdict
from tests.zoo.trial import BASIC

pytestmark = pytest.mark.slow
SAMPLE = [*random.Random(8).sample(models.CAUSAL, 3), "encoder-decoder/t5", "multimodal/llava"]


@pytest.fixture(scope="module")
def cluster():
    with pk.Cluster(2, device="cpu", threads=1) as cluster:
        yield cluster


@pytest.mark.parametrize("name", SAMPLE)
def test_it_loads_trains_and_saves_as_in_transformers(cluster, name):
    result = run_type(cluster, name, BASIC)
    if "unbuilt" in result:
        pytest.skip(f"transformers cannot run a shrunk {name}: {result['unbuilt']}")
    assert verdict(result) == "pass", result
    assert result["tp"]["split"]
