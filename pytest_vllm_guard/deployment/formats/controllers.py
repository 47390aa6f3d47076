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
    count_in,
)

_AS_WRITTEN = re.compile(
    r"Pod|Deployment(Config)?|StatefulSet|DaemonSet|Replica(Set|tionController)|(Cron)?Job|JobSet|"
    r"LeaderWorkerSet|DisaggregatedSet|Rollout"
)
_OF_KUBERAY = ("RayCluster", "RayJob", "RayService")
_DESCRIBES_A_SERVER = re.compile(r"args|command|engine\w*|image|model\w*|preset")


def pods_of(resource: Resource, place: str) -> Iterator[Pod | Refusal]:
    if resource.kind == "CustomResourceDefinition":
        return
    hints_at_vllm = "vllm" in str(resource.spec).lower()
    whose = "vLLM's" if hints_at_vllm else "its"
    built = f"{place} leaves {whose} command to a controller, which is not read; {GIVE_THE_POD}"
    if resource.kind == "ModelService":  # its containers patch a template that the controller keeps
        yield Refusal(built, True, hints_at_vllm)
        return
    is_as_written = bool(_AS_WRITTEN.fullmatch(resource.kind))
    has_pods = False
    for fields, key, above in pods_under(resource.spec):
        spec = shaped(fields, PodSpec, place)
        pod = Pod(spec, [], is_as_written, variables=above)
        if "LWS_WORKER_INDEX" in above and "LWS_WORKER_INDEX" in str(fields):
            pod.notes.append("It was read as the first pod of its group.")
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
    if not (has_pods or is_as_written) and _has_key_of_a_server(resource.spec):
        yield Refusal(built, hints_at_vllm=hints_at_vllm)


def pods_under(
    value: object, key: str = "spec", variables: dict[str, str] | None = None
) -> Iterator[tuple[dict[str, object], str, dict[str, str]]]:
    """Yields each object that lists containers, with its key and any variables of its group."""
    if isinstance(value, list):
        for each in value:
            yield from pods_under(each, key, variables)
    elif isinstance(value, dict) and isinstance(value.get("containers"), list):
        yield value, key, variables or {}
    elif isinstance(value, dict):
        for inner, each in value.items():
            if key == "leaderWorkerTemplate":
                leads = inner == "leaderTemplate" or not value.get("leaderTemplate")
                variables = group_variables(str(count_in(value.get("size")) or 1), leads)
            yield from pods_under(each, inner, variables)


def group_variables(size: str, is_the_leader: bool) -> dict[str, str]:
    """A LeaderWorkerSet gives its pods these. Each of the other pods has an index of its own."""
    return {"LWS_GROUP_SIZE": size} | ({"LWS_WORKER_INDEX": "0"} if is_the_leader else {})


def _has_key_of_a_server(value: object) -> bool:
    if isinstance(value, dict):
        has_one = any(_DESCRIBES_A_SERVER.fullmatch(str(key)) for key in value)
        return has_one or _has_key_of_a_server(list(value.values()))
    return isinstance(value, list) and any(map(_has_key_of_a_server, value))
