"""Starts vLLM's real GPU engine with dummy weights, and sends it requests."""

import pytest

from . import SUITE_MARKS
from .families import FAMILIES, SMALLEST

pytestmark = SUITE_MARKS


@pytest.mark.guard_rehearsal(deployment=True)
def test_the_deployment(rehearse):
    rehearse(only="full")


@pytest.mark.guard_rehearsal(deployment=False)
def test_a_small_dense_model(rehearse, tmp_path):
    rehearse(SMALLEST.command(tmp_path), only="full")


@pytest.mark.guard_rehearsal(deployment=False, tier="full")
@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_family(rehearse, family, tmp_path):
    rehearse(FAMILIES[family].command(tmp_path), only="full")
