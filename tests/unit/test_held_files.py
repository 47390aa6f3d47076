"""A text that an input holds can be read while we run, and is on no disk once we have ended."""

import os
import signal
import subprocess
import sys

import pytest

from pytest_vllm_guard.deployment.commands import from_text

CONFIG = "model: m\napi-key: LEAK-0123456789\n"
POD = """\
apiVersion: v1
kind: ConfigMap
metadata: {name: c}
data: {a.yaml: "model: m\\napi-key: LEAK-0123456789\\n"}
---
apiVersion: v1
kind: Pod
spec:
  volumes: [{name: c, configMap: {name: c}}]
  containers:
  - {image: vllm/vllm-openai, workingDir: /etc/v, args: [--config, a.yaml],
     volumeMounts: [{name: c, mountPath: /etc/v}]}
"""
PROGRAM = """
import os, subprocess, sys
from pytest_vllm_guard.deployment import commands, texts
texts.share_stream("-")
path = commands.from_text("-").local_arguments[1]
assert path.endswith(".yaml")
subprocess.run(["cat", path])
os.kill(os.getpid(), int(sys.argv[1]))
"""


@pytest.mark.parametrize("ending", [0, signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("text", [CONFIG, POD], ids=["piped", "ConfigMap"])
def test_no_key_outlasts_the_process(tmp_path, text, ending):
    run = subprocess.run(
        [sys.executable, "-c", PROGRAM, str(int(ending))],
        input=text,
        env=os.environ | {"TMPDIR": str(tmp_path), "VLLM_GUARD_CACHE": str(tmp_path / "cache")},
        capture_output=True,
        text=True,
    )
    assert run.stdout == CONFIG
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


def test_what_earlier_releases_kept_is_removed(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_GUARD_CACHE", str(tmp_path))
    (old := tmp_path / "deployments/0123456789abcdef").mkdir(parents=True)
    (old / "config.yaml").write_text(CONFIG)
    (record := old.with_suffix(".json")).write_text("{}")
    compiled = tmp_path / "modules/a/sm90/rehearsal/vllm/torch_compile_cache/b/rank_0_0/backbone"
    compiled.mkdir(parents=True)
    (compiled / "cache_key_factors.json").write_text('{"env": {"VLLM_API_KEY": "LEAK"}}')
    from_text("vllm serve m")
    assert list(compiled.iterdir()) == []
    assert list(old.parent.iterdir()) == [record]
