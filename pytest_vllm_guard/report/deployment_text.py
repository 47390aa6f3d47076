"""Words what `check` found of a deployment."""

from __future__ import annotations

from collections.abc import Iterator

from pytest_vllm_guard.engine.judgements import Deployment, LayerKind, MemoryEstimate
from pytest_vllm_guard.report.document import Aside, Block, Code, Detail, Paragraph, Section, Table


def describe_deployment(deployment: Deployment) -> Iterator[Block]:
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
    if deployment.unexercised:
        yield Paragraph(", ".join(deployment.unexercised), "Parsed, and not exercised:")
    if not deployment.rehearsal:  # a rehearsal lists its own, which are these and more
        yield Section("vLLM's warnings", [*map(Paragraph, deployment.warnings)])
    yield from (Aside(note, "Note:") for note in deployment.notes)


def _layer(kind: LayerKind) -> Paragraph:
    heads = f", {kind.query_heads}/{kind.kv_heads} heads a rank of size {kind.head_size}"
    window = f", window {kind.window + 1}" if kind.window else ""
    return Paragraph(f"{kind.backend}{heads if kind.head_size else ''}{window}", f"{kind.name}:")


def memory_rows(memory: MemoryEstimate) -> list[tuple[str, str]]:
    """Only the records of earlier releases guess at an overhead. The others give a bound."""
    at_most, fits = ("", "fits") if memory.overhead else (", at most", "could fit")
    left, longest = f"{memory.kv_available:.1f} GiB", str(memory.longest_length)
    if memory.unknowns:
        left = longest = "not known"
    uncounted = "not counted; `rehearse` measures them"
    return [
        ("vLLM may use", f"{memory.usable:.1f} GiB"),
        ("weights", f"{memory.weights:.1f} GiB"),
        ("activations and runtime", f"{memory.overhead:.1f} GiB" if memory.overhead else uncounted),
        (f"left for the KV cache{at_most}", left),
        ("KV cache for one request of full length", f"{memory.kv_needed:.1f} GiB"),
        (f"largest max_model_len that {fits}", longest),
    ]
