"""Makes a case's logits, and says which tokens a sampler may give, and how often."""

from __future__ import annotations

import torch

from pytest_vllm_guard.datatypes.errors import CheckFailed
from pytest_vllm_guard.kernels.sampling import LIKELY_TOKENS, SamplingCase
from pytest_vllm_guard.kernels.tensors import draw, generator_for

# A kernel sums up to a vocabulary's probabilities in fp32, in an order of its own.
_SUM_ERROR = 1e-4
# A kernel searches for top-p's threshold in a fixed number of rounds, so logits this close tie.
_THRESHOLD_ERROR = 1e-3
# A right sampler exceeds this, for one token, about twice in a billion cases.
_SURPRISE = 20.0
_FREE, _PERIOD = 2, 3


def logits_of(case: SamplingCase, rows: int) -> torch.Tensor:
    """The likely tokens of a peaked row include the vocabulary's first or last."""
    logits = draw(case.id, rows, case.vocabulary, dtype=torch.float32)
    if case.logits == "flat":
        return logits
    order = generator_for(case.id)
    for number, row in enumerate(logits):
        others = 1 + torch.randperm(case.vocabulary - 2, generator=order)[: LIKELY_TOKENS - 1]
        likely = torch.cat([others, torch.tensor([-(number % 2)])]).roll(number)
        # Together they have most of the probability, unless a grammar gives them all of it.
        peaks = row.logsumexp(0) + torch.linspace(1, -1, LIKELY_TOKENS)
        if case.logits == "constrained":
            row.fill_(-torch.inf)
        row[likely] = peaks
    return logits


def limits_of(case: SamplingCase) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    """Every third request asks for no limit, as requests of one batch differ."""
    is_free = torch.arange(case.requests) % _PERIOD == _FREE
    top_k = torch.where(is_free, case.vocabulary, case.top_k).int() if case.top_k else None
    return top_k, torch.where(is_free, 1.0, case.top_p) if case.top_p else None


def kept_tokens(
    logits: torch.Tensor, top_k: torch.Tensor | None, top_p: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the tokens that must be kept, and those that may. Top-p counts within the top k."""
    ranked, order = logits.double().sort(descending=True)
    must = may = ranked > -torch.inf
    if top_k is not None:
        last = ranked.gather(1, top_k.long()[:, None] - 1)
        is_tied = (ranked >= last).sum(1, keepdim=True) > top_k[:, None]
        must, may = must & ((ranked > last) | (~is_tied & (ranked == last))), may & (ranked >= last)
    if top_p is not None:
        shares = ranked.masked_fill(~may, -torch.inf).softmax(-1)
        ends = shares.cumsum(-1)
        # Of tied logits, any may be the one that is dropped.
        first = torch.searchsorted(-ranked, -ranked - _THRESHOLD_ERROR)
        last = torch.searchsorted(-ranked, -ranked + _THRESHOLD_ERROR, right=True)
        earliest, latest = (ends - shares).gather(1, first), (ends - shares).gather(1, last - 1)
        must = must & (latest < top_p[:, None] - _SUM_ERROR)
        may = may & (earliest <= top_p[:, None] + _SUM_ERROR)
    return must.scatter(1, order, must), may.scatter(1, order, may)


def allowed_tokens(
    case: SamplingCase, logits: torch.Tensor
) -> list[tuple[list[int], torch.Tensor]]:
    """Groups the requests by their limits, and says which tokens each group may get from a row."""
    everyone = list(range(case.requests))
    if case.greedy:
        return [(everyone, logits == logits.max())]
    _, may = kept_tokens(logits[None], *(e if e is None else e[:1] for e in limits_of(case)))
    if not case.has_limits:
        return [(everyone, may[0])]
    free = everyone[_FREE::_PERIOD]
    return [(sorted({*everyone} - {*free}), may[0]), (free, logits > -torch.inf)]


def require_none(faults: torch.Tensor, message: str, code: str) -> None:
    """`message` is given the indices of the first fault."""
    if faults.any():
        raise CheckFailed("output", message.format(*faults.nonzero()[0].tolist()), code)


def compare_frequencies(what: str, tokens: torch.Tensor, chances: torch.Tensor) -> float:
    """Tests the count of each likely token, and that of the rest, by Chernoff's bound.

    Returns the largest surprise as a share of the one that is allowed.
    """
    if not len(tokens):
        return 0.0
    likely = chances.topk(LIKELY_TOKENS).indices
    seen = (tokens[:, None] == likely).double().mean(0)
    seen, wanted = (torch.cat([x, (1 - x.sum()).clamp(0)[None]]) for x in (seen, chances[likely]))
    seen, wanted = seen.clamp(max=1), wanted.double().clamp(1e-12, 1 - 1e-12)
    divergence = seen.xlogy(seen / wanted) + (1 - seen).xlogy((1 - seen) / (1 - wanted))
    share, worst = (len(tokens) * divergence / _SURPRISE).max(0)
    if share > 1:
        name = f"token {int(likely[worst])}" if worst < LIKELY_TOKENS else "an unlikely token"
        raise CheckFailed(
            "distribution",
            f"{what} was {name} in {seen[worst]:.3f} of {len(tokens)} draws, "
            f"where its probability is {wanted[worst]:.3f}",
            "likely" if worst < LIKELY_TOKENS else "unlikely",
        )
    return float(share)
