"""Times the reading of each format as it grows in each way, up to its limit of size.

A text that passes another limit on the way, such as that of steps, must be refused as quickly.
"""

from __future__ import annotations

import argparse
import json
import math
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

from ci.benchmarks.costs import report
from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.deployment import commands, inputs  # noqa: F401  # importing is not timed
from pytest_vllm_guard.deployment.input_screen import screen
from pytest_vllm_guard.deployment.limits import LARGEST_FILE, LARGEST_MANIFESTS

GROWTH = 8
MOST_PER_BYTE = 2.5
"""A byte of the largest file may take this many times as long. Quadratic time gives `GROWTH`."""
_MOST_SECONDS = 60
_NOISE_SECONDS = 0.02
_IMAGE = "vllm/vllm-openai:v0.26.0"
_SERVER = f"name: v, image: '{_IMAGE}'"


def _resource(kind: str, spec: str, name: str = "a", group: str = "serving.kserve.io") -> str:
    return f"---\napiVersion: {group}/v1\nkind: {kind}\nmetadata: {{name: {name}}}\n{spec}\n"


def _pod(container: str, rest: str = "", name: str = "a") -> str:
    return _resource("Pod", f"spec: {{containers: [{{{_SERVER}, {container}}}], {rest}}}", name)


def _dynamo(services: str, envs: str = "") -> str:
    return _resource("DynamoGraphDeployment", f"spec: {{envs: [{envs}], services: {{{services}}}}}")


def _ray(models: str, variables: str = "") -> str:
    config = json.dumps(
        f"applications: [{{args: {{llm_configs: [{models}]}}}}]", ensure_ascii=False
    )
    cluster = f"{{template: {{spec: {{containers: [{{env: [{variables}]}}]}}}}}}"
    return _resource("RayService", f"spec: {{serveConfigV2: {config}, cluster: {cluster}}}")


def _llm_service(fields: str, name: str = "a") -> str:
    return _resource("LLMInferenceService", f"spec: {{model: {{uri: 'hf://m'}}, {fields}}}", name)


_VARIABLE, _MOUNT = "«{name: V#, value: x}, »", "«{name: v#, mountPath: /m#}, »"
_WORKER = "«w#: {extraPodSpec: {mainContainer: {args: ['python -m dynamo.vllm --model m#']}}}, »"
_MODEL = "«{model_loading_config: {model_id: m#}}, »"
_MAP = _resource("ConfigMap", "data: {«k#: x, »}")
_SERVICE = "spec: {predictor: {model: {modelFormat: {name: f}}}}"
_RUNTIME = "spec: {supportedModelFormats: [{name: f, autoSelect: true}], containers: [%s]}"
_RUNTIME %= "{name: kserve-container, command: [vllm, serve, m], env: [%s]}"
_CONFIG = f"spec: {{template: {{containers: [{{name: main, env: [{_VARIABLE}]}}]}}}}"
_COMPOSE = f"services:\n  a: {{image: '{_IMAGE}', command: [m, %s], %s}}\n"
_UNIT = "[Service]\n%sExecStart=vllm serve m %s\n"

# What stands between « and » is repeated, with its number for each #.
MANIFESTS = {
    "documents": _pod("args: [m]") + "«" + _resource("Service", "spec: {}", "s#") + "»",
    "a list": "apiVersion: v1\nkind: List\nitems: [«{kind: Service, metadata: {name: s#}}, »]",
    "roles": "«" + _pod("args: [m#]", name="p#") + "»",
    "identical roles": "«" + _pod("args: [m]", name="p#") + "»",
    "variables": _pod(f"args: [m], env: [{_VARIABLE}]"),
    "secrets": _pod("args: [m], env: [«{name: V#_TOKEN, value: hidden-words-#}, »]"),
    "arguments": _pod("args: [m, «--flag-#, »]"),
    "aliases": _pod("env: [&v {name: V, value: x}, «*v, »], args: [m]"),
    "merge keys": _pod("x: &v {a: b}, args: [m], y: {«<<: *v, »}"),
    "blank lines": "apiVersion: v1\n«\n»" + _pod("args: [m]"),
    "containers and volumes": _resource(
        "Pod", f"spec: {{containers: [«{{{_SERVER}, args: [m]}}, »], volumes: [«{{name: v#}}, »]}}"
    ),
    "mounts and arguments": _pod(
        f"args: [«/m#/{'x' * 200}, »], volumeMounts: [{_MOUNT}]",
        "volumes: [«{name: v#, hostPath: {path: /h#}}, »]",
    ),
    "files and arguments": _MAP
    + _pod(
        f"args: [«{'x' * 100}, »], volumeMounts: [{{name: v, mountPath: /m}}]",
        "volumes: [{name: v, configMap: {name: a}}]",
    ),
    "a shared ConfigMap": _MAP + "«" + _pod("envFrom: [{configMapRef: {name: a}}]") + "»",
    "KServe, a shared runtime": _resource("ServingRuntime", _RUNTIME % _VARIABLE)
    + f"«{_resource('InferenceService', _SERVICE, 's#')}»",
    "KServe, runtimes": f"«{_resource('ServingRuntime', _RUNTIME % '', 'r#')}»"
    + f"«{_resource('InferenceService', _SERVICE, 's#')}»",
    "KServe, LLM services": "«" + _llm_service("prefill: {}", "s#") + "»",
    "KServe, configurations": _resource("LLMInferenceServiceConfig", _CONFIG)
    + _llm_service("baseRefs: [«{name: a}, »]"),
    "Dynamo, workers": _dynamo(_WORKER),
    "Dynamo, shared variables": _dynamo(_WORKER, _VARIABLE),
    "RayService, models": _ray(_MODEL),
    "RayService, a shared pod": _ray(_MODEL, _VARIABLE),
}
OTHER_FILES = {
    "script, variables": "«export V#=x\n»vllm serve m",
    "script, conditions": "«[ a = b ] && echo #\n»vllm serve m",
    "script, arithmetic": "N=0\n«N=$((N + 1))\n»vllm serve m --seed $N",
    "script, arguments": "vllm serve m «--flag-# »",
    "script, servers": "«vllm serve m# &\n»",
    "script, secrets and other scripts": "«export V#_TOKEN=hidden-words-#\n»«bash s#.sh\n»",
    "docker run, mounts": f"docker run «-v /h#:/m# -e V#=x »{_IMAGE} «/m#/x »",
    "compose, services": f"services:\n«  s#: {{image: '{_IMAGE}', command: m#}}\n»",
    "compose, variables": _COMPOSE % ("«'${V#:-x}', »", "environment: {«V#: x, »}"),
    "compose, aliases": _COMPOSE % ("&a x, «*a, »", ""),
    "systemd, variables": _UNIT % ("«Environment=V#=x\n»", "«$V# »"),
    "systemd, continued lines": _UNIT % ("", "«\\\n --flag-#»"),
    "Dockerfile, variables": f'FROM {_IMAGE}\n«ENV V#=x\n»CMD ["m"]',
    "Dockerfile, stages": f'FROM {_IMAGE} AS s\n«FROM s AS s\nENV V#=x\n»CMD ["m"]',
    "vLLM's YAML, flags": "«flag-#: x\n»",
    "vLLM's YAML, blank lines": "model: m\n«\n»",
    "SkyPilot, tasks": "«---\nrun: vllm serve m#\n»",
    "SkyPilot, variables": "envs: {«V#: x, »}\nrun: vllm serve m «$V# »",
    "Ray Serve, models": f"applications: [{{args: {{llm_configs: [{_MODEL}]}}}}]",
    "Ray Serve, shared variables": "applications: [{runtime_env: {env_vars: {«V#: x, »}}, "
    + f"args: {{llm_configs: [{_MODEL}]}}}}]",
    "Python": "import vllm\n«\n»LLM()",
}


def text_of(form: str, size: int) -> str:
    """Repeats each part equally often, so that the text has at most `size` bytes."""
    parts = form.replace("»", "«").split("«")
    fixed, repeated = ("".join(parts[start::2]) for start in (0, 1))
    count = (size - len(fixed)) // len(repeated.replace("#", "123456"))
    return "".join(
        "".join(part.replace("#", f"{each:06}") for each in range(count)) if index % 2 else part
        for index, part in enumerate(parts)
    )


def reading(text: str) -> tuple[float, bool]:
    """Returns the seconds of CPU, and whether the text was past a limit."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["VLLM_GUARD_CACHE"] = folder  # or a large cache would be looked through
        (path := Path(folder, "input")).write_text(text)
        signal.signal(signal.SIGPROF, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_PROF, _MOST_SECONDS)
        start, refusal = time.process_time(), ""
        try:
            screen(commands.from_file(path))
        except SetupError as error:
            refusal = str(error)
        except KeyboardInterrupt:
            return math.inf, False
        return time.process_time() - start, "limit of" in refusal


def is_linear(name: str, form: str, size: int) -> bool:
    """Each text gets a process of its own, since a process remembers the secrets that it read."""
    texts = (text_of(form, each) for each in (size // GROWTH, size))
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        (small, _), (large, is_refused) = pool.map(reading, texts, chunksize=1)
    what = (
        f"{name}: {size >> 10} KiB {'refused' if is_refused else 'read'} in {large:.2f} s; growth"
    )
    return report(what, large / (GROWTH * max(small, _NOISE_SECONDS)), high=MOST_PER_BYTE)


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", default="", help="run only the shapes whose names have this text")
    parser.add_argument("--manifests", type=int, default=LARGEST_MANIFESTS, metavar="BYTES")
    options, met = parser.parse_args(), []
    for forms, size in ((OTHER_FILES, LARGEST_FILE), (MANIFESTS, options.manifests)):
        met += [is_linear(name, form, size) for name, form in forms.items() if options.k in name]
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
