"""Words what `check` found of a deployment."""

from __future__ import annotations

from collections.abc import Iterator

from pytest_vllm_guard.engine.judgements import Deployment, MemoryEstimate

_LEFT = "left for the KV cache"
_LONGEST = "largest max_model_len that fits"


def describe_deployment(deployment: Deployment) -> Iterator[str]:
    yield f"Command: {deployment.command}"
    if deployment.layers:
        yield "\nAttention:"
    for kind in deployment.layers:
        heads = f", {kind.query_heads}/{kind.kv_heads} heads a rank of size {kind.head_size}"
        window = f", window {kind.window + 1}" if kind.window else ""
        yield f"  {kind.name}: {kind.backend}{heads if kind.head_size else ''}{window}"
    if "dtype" in deployment.settings:
        yield "\nResolved settings:"
        yield from (f"  {name:<24}{value}" for name, value in deployment.settings.items())
    if deployment.memory:
        yield "\nMemory of the fullest GPU (an ESTIMATE):"
        yield from (f"  {name:<40}{value:>12}" for name, value in memory_rows(deployment.memory))
    for title, outcome in (("Problems", "failed"), ("Not checked", "not_checked")):
        if chosen := deployment.those(outcome):
            yield f"\n{title}:"
            yield from (f"  {each.subject}: {each.text}" for each in chosen)
    if deployment.unexercised:
        yield f"\nParsed, and not exercised: {', '.join(deployment.unexercised)}"
    # A rehearsal lists its own, which are these and more.
    if deployment.warnings and not deployment.rehearsal:
        yield "\nvLLM's warnings:"
        yield from (f"  {text}" for text in deployment.warnings)
    yield ""
    yield from (f"Note: {note}" for note in deployment.notes)


def memory_rows(memory: MemoryEstimate) -> list[tuple[str, str]]:
    sizes = {
        "vLLM may use": memory.usable,
        "weights": memory.weights,
        "activations and runtime": memory.overhead,
        _LEFT: memory.kv_available,
        "KV cache for one request of full length": memory.kv_needed,
    }
    rows = {name: f"{size:.1f} GiB" for name, size in sizes.items()}
    rows[_LONGEST] = str(memory.longest_length)
    if memory.unknowns:
        rows[_LEFT] = rows[_LONGEST] = "not known"
    return list(rows.items())
