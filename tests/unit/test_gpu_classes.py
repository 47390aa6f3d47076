"""GPU classes, their forms, and which of them a test gets."""

import re

import pytest

from ci.maintain.suite_runs import CHECKOUT
from pytest_vllm_guard.hardware.profiles import PROFILES, classify, models_of
from pytest_vllm_guard.hardware.targets import Targets
from pytest_vllm_guard.known_bugs import catalogue


@pytest.mark.parametrize(
    ("name", "gpu_class"),
    [
        ("NVIDIA B200", "b200"),
        ("NVIDIA GB200", "gb200"),
        ("NVIDIA B300 SXM6 PC", "b300"),
        ("NVIDIA GH200 480GB", "gh200"),
        ("NVIDIA H20-3e", "h20"),
        ("NVIDIA RTX PRO 6000 Blackwell Workstation Edition", "rtxpro6000"),
        ("NVIDIA L40", "l40"),
        ("NVIDIA A100 80GB PCIe", "a100"),
        ("NVIDIA A800 80GB PCIe", "a800"),
        ("NVIDIA GeForce RTX 3060 Ti", "rtx3060ti"),
        ("NVIDIA H100", "unlisted_h100"),
    ],
)
def test_classes_match_whole_names(name, gpu_class):
    assert classify(name) == gpu_class


@pytest.mark.parametrize("profile", PROFILES.values(), ids=PROFILES)
def test_a_card_of_each_listed_name_has_its_markers(profile):
    for name in profile.names:
        assert {profile.gpu_class, profile.form_of or profile.gpu_class} <= set(models_of(name))


@pytest.mark.parametrize(
    ("asked", "marked", "gpus"),
    [
        ("", "", "b200"),
        ("", "hopper", "h100"),
        ("", "blackwell", "b200"),
        ("", "ampere", "a100"),
        ("", "h100 gb10", "h100 gb10"),
        ("", "a100_pcie_40gb", "a100_pcie_40gb"),
        ("h100", "", "h100"),
        ("h100_nvl", "", "h100_nvl"),
        ("h100_nvl", "h100", "h100_nvl"),
        ("h20", "hopper", "h20"),
        ("hopper", "", "h100 h200 gh200 h20"),
        ("blackwell", "", "b200 b300 gb200 rtx5090 rtxpro6000 gb10"),
        ("ampere", "", "a100 a800 rtx3060"),
        ("ada", "", "l4 l40s rtx4090"),
    ],
)
def test_a_form_is_simulated_only_when_it_is_named(asked, marked, gpus):
    chosen = Targets(set(asked.split()), None).for_test(set(marked.split()))
    assert [gpu.gpu_class for gpu in chosen] == gpus.split()


def test_a_known_bug_that_names_hardware_can_be_simulated():
    markers = {name for profile in PROFILES.values() for name in profile.simulated().markers}
    for bug in catalogue().values():
        assert not bug.hardware or markers & set(bug.hardware), bug.id


def test_the_manual_has_the_figures_of_each_class_and_form():
    page = (CHECKOUT / "docs/hardware.md").read_text()
    rows = re.findall(
        r"^\| `(\w+)`.*\| (\d+\.\d) \| (\d+) \| (\d+,\d+)[^|]*\|$", page, re.MULTILINE
    )
    assert rows == [
        (name, "{}.{}".format(*each.capability), str(each.multiprocessors), f"{each.memory_mib:,}")
        for name, each in PROFILES.items()
    ]
