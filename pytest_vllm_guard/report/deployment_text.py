"""Words what a run found of a deployment."""

from __future__ import annotations

from collections.abc import Iterator

from pytest_vllm_guard.engine.judgements import Deployment, LayerKind, MemoryEstimate
from pytest_vllm_guard.engine.manifest import Rehearsal
from pytest_vllm_guard.report import miniatures
from pytest_vllm_guard.report.document import Aside, Block, Code, Detail, Paragraph, Section, Table
from pytest_vllm_guard.report.manifests import size_text
from pytest_vllm_guard.report.record import WHOLE_REHEARSAL, RunRecord

_LIBRARIES = ("vllm", "flashinfer-python", "torch", "transformers")


def describe_deployment(deployment: Deployment) -> Iterator[Block]:
    """Yields all but its notes."""
    yield Code(deployment.command, "Command:")
    yield Section("Attention", [*map(_layer, deployment.layers)])
    settings = Table([(name, str(value)) for name, value in deployment.settings.items()])
    detail = Detail.TERMINAL if "dtype" in deployment.settings else Detail.PAGE
    yield Section("Resolved settings", [settings], detail=detail)
    if memory := deployment.memory:
        yield Section("Memory of the fullest GPU (an ESTIMATE)", [Table(memory_rows(memory))])
    for title, outcome in (("Problems", "failed"), ("Not checked", "not_checked")):
        chosen = deployment.those(outcome)
        yield Section(title, [Paragraph(f"{each.subject}: {each.text}") for each in chosen])
    if flags := unexercised_flags(deployment):
        yield Paragraph(", ".join(flags), "Parsed, and not exercised:")
    if not deployment.rehearsal:  # a rehearsal lists its own, which are these and more
        yield Section("vLLM's warnings", [*map(Paragraph, deployment.warnings)])


def notes_of(deployment: Deployment) -> list[Paragraph]:
    return [Aside(note, "Note:") for note in deployment.notes]


def unexercised_flags(deployment: Deployment) -> list[str]:
    """Any flag may be why vLLM refused the whole, so none is then said to have done nothing."""
    refused = {each.subject for each in deployment.those("failed")}
    return [] if refused & {"command line", "configuration"} else deployment.unexercised


def _layer(kind: LayerKind) -> Paragraph:
    heads = f", {kind.query_heads}/{kind.kv_heads} heads a rank of size {kind.head_size}"
    window = f", window {kind.window + 1}" if kind.window else ""
    return Paragraph(f"{kind.backend}{heads if kind.head_size else ''}{window}", f"{kind.name}:")


def memory_rows(memory: MemoryEstimate) -> list[tuple[str, str]]:
    left, longest = size_text(memory.kv_available), str(memory.longest_length)
    if memory.unknowns:
        left = longest = "not known"
    return [
        ("vLLM may use", size_text(memory.usable)),
        ("weights", size_text(memory.weights)),
        ("activations and runtime", size_text(memory.overhead)),
        ("left for the KV cache", left),
        ("KV cache for one request of full length", size_text(memory.kv_needed)),
        ("largest max_model_len that fits", longest),
    ]


def facts_of(old: RunRecord, new: RunRecord) -> Iterator[Paragraph]:
    """Heads the comparison of two runs, of which the new one has a deployment."""
    assert new.deployment
    yield Code(new.deployment.command, "Deployment:")
    if old.deployment and old.deployment.command != new.deployment.command:
        yield Code(old.deployment.command, "Before:")
    was, now = _gpus(old), _gpus(new)
    gpus = now if was in ("", now) else f"{was} for the old stack; {now} for the new one"
    yield Paragraph(gpus, "GPU:")
    for name, record in (("Old", old), ("New", new)):
        stack = (f"{each} {record.stack[each]}" for each in _LIBRARIES if each in record.stack)
        yield Paragraph(f"{', '.join(stack)}. {_how_it_went(record)}", f"{name}:")


def _gpus(record: RunRecord) -> str:
    if not (record.deployment and (gpu := record.gpus.get(record.deployment.gpu_class))):
        return ""
    count = record.deployment.settings.get("gpus")
    kind = "SIMULATED" if gpu["simulated"] else "real"
    return f"{count} x {gpu['name']}, {kind}" if count else f"{gpu['name']}, {kind}"


def _how_it_went(record: RunRecord) -> str:
    deployment = record.deployment or Deployment("")
    if not deployment.miniature:
        return _at_full_size(record, deployment.rehearsal)
    first = _at_full_size(record, deployment.rehearsal) if deployment.rehearsal else ""
    return f"{first} {miniatures.what_it_found(deployment.miniature)}".strip()


def _at_full_size(record: RunRecord, rehearsal: Rehearsal | None) -> str:
    if rehearsal is None:
        reasons = (each.reason for each in record.results if each.id == WHOLE_REHEARSAL)
        return next(reasons, None) or "It was not rehearsed."
    if rehearsal.failure:
        return f"It failed in the stage {rehearsal.failure.stage!r}."
    if rehearsal.finished:
        is_refused = any(each.is_of_check and each.is_failing for each in record.results)
        how = ", once we had set its problems aside" * is_refused + ", with a gap" * bool(
            rehearsal.gaps
        )
        return f"It started and served{how}."
    stage = rehearsal.stages[-1].name if rehearsal.stages else "start"
    return f"Its rehearsal stopped in the stage {stage!r}, with no verdict."
