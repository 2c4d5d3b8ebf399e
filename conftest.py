"""What the `>>>` examples in docstrings and in docs/ may assume: `pk`, `torch` and an empty folder."""

import pytest


@pytest.fixture(autouse=True)
def _example_context(request):
    if isinstance(request.node, pytest.DoctestItem):
        import torch

        import parakit

        request.getfixturevalue("doctest_namespace").update(pk=parakit, torch=torch)
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
