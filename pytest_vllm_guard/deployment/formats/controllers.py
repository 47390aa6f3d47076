"""Says which pods a resource's controller makes of it, or that only the controller knows."""

from __future__ import annotations

import re
from collections.abc import Iterator

from pytest_vllm_guard.deployment.container import Refusal
from pytest_vllm_guard.deployment.formats.detection import GIVE_THE_POD
from pytest_vllm_guard.deployment.formats.documents import shaped
from pytest_vllm_guard.deployment.formats.kubernetes_shapes import (
    ContainerSpec,
    Pod,
    PodSpec,
    Resource,
)

_AS_WRITTEN = re.compile(
    r"Pod|Deployment(Config)?|StatefulSet|DaemonSet|Replica(Set|tionController)|(Cron)?Job|JobSet|"
    r"LeaderWorkerSet|Rollout"
)
_OF_KUBERAY = ("RayCluster", "RayJob", "RayService")
# Their containers are patches to a template that the controller keeps.
_BUILDS_THE_COMMAND = re.compile(r"LLMInferenceService(Config)?|ModelService")
_DESCRIBES_A_SERVER = re.compile(r"args|command|engine\w*|image|model\w*|serveConfigV2|preset")


def pods_of(resource: Resource, place: str) -> Iterator[Pod | Refusal]:
    if resource.kind == "CustomResourceDefinition":
        return
    hints_at_vllm = "vllm" in str(resource.spec).lower()
    whose = "vLLM's" if hints_at_vllm else "its"
    built = f"{place} leaves {whose} command to a controller, which is not read; {GIVE_THE_POD}"
    if _BUILDS_THE_COMMAND.fullmatch(resource.kind):
        yield Refusal(built, not resource.kind.endswith("Config"), hints_at_vllm)
        return
    is_as_written = bool(_AS_WRITTEN.fullmatch(resource.kind))
    has_pods = False
    for fields, key in _pods_under(resource.spec, "spec"):
        spec = shaped(fields, PodSpec, place)
        pod = Pod(spec, [], is_as_written)
        for each in (shaped(given, ContainerSpec, place) for given in spec.containers):
            if is_as_written and not each.image and (each.args or each.command):
                text = f"{place} has a container with no image, so it is a patch; render the whole"
                yield Refusal(f"{text} with `kubectl kustomize FOLDER | vllm-guard check -`")
            elif is_as_written or each.command or (each.image and key == "spec"):
                pod.containers.append(each)
            else:
                yield Refusal(built, hints_at_vllm=hints_at_vllm)
        if resource.kind in _OF_KUBERAY:
            for each in filter(lambda each: each.command, pod.containers):
                # KubeRay hands the words to a shell, in front of its own `ray start`.
                each.command, each.args = ["bash", "-c", " ".join(each.command + each.args)], []
        elif not is_as_written:
            pod.notes.append(
                f"The controller of {resource} was taken to add nothing to the command."
            )
        has_pods = True
        yield pod
    if resource.kind == "RayService" and "ray.serve.llm" in str(resource.spec):
        yield Refusal(built, is_a_server=True)
    elif not (has_pods or is_as_written) and _has_key_of_a_server(resource.spec):
        yield Refusal(built, hints_at_vllm=hints_at_vllm)


def _pods_under(value: object, key: str) -> Iterator[tuple[dict[str, object], str]]:
    """Yields each object that lists containers, with the key that it stands under."""
    if isinstance(value, list):
        for each in value:
            yield from _pods_under(each, key)
    elif isinstance(value, dict) and isinstance(value.get("containers"), list):
        yield value, key
    elif isinstance(value, dict):
        for inner, each in value.items():
            yield from _pods_under(each, inner)


def _has_key_of_a_server(value: object) -> bool:
    if isinstance(value, dict):
        has_one = any(_DESCRIBES_A_SERVER.fullmatch(str(key)) for key in value)
        return has_one or _has_key_of_a_server(list(value.values()))
    return isinstance(value, list) and any(map(_has_key_of_a_server, value))
