"""What `puna perplexity` prints. The labels are llama-perplexity's, since scripts search for them."""

import numpy as np

from puna.engine.estimates import Comparison, Estimate, mean, perplexity
from puna.engine.perplexity import Scores

_HEADINGS = ("PPL", "ln(PPL(Q)/PPL(base))", "KL Divergence", "Δp RMS", "Same top p")
_PERCENTILES = (100, 99.9, 99, 95, 90, 75, 50, 25, 10, 5, 1, 0.1, 0)
_NAMED: dict[float, str] = {100: "Maximum", 50: "Median", 0: "Minimum"}


def running_perplexity(chunk: int, scores: Scores) -> str:
    return f"[{chunk}]{perplexity(scores).value:.4f},"


def final_perplexity(scores: Scores) -> str:
    value, error = perplexity(scores)
    return f"\nFinal estimate: PPL = {value:.4f} +/- {error:.5f}\n"


def running_comparison(chunk: int, scores: Scores) -> str:
    c = Comparison(scores)
    cells = (
        *(
            _figure(c.perplexity, "9.4f"),
            _figure(c.log_ratio, "10.5f"),
            _figure(mean(c.divergences), "10.5f"),
        ),
        *(_figure(estimate, "6.3f") + " %" for estimate in (c.rms_shift, c.same_top)),
    )
    headings = "".join(f"    {heading:^{len(cell)}}" for heading, cell in zip(_HEADINGS, cells, strict=True))
    row = f"{chunk:4}" + "".join(f"    {cell}" for cell in cells) + "\n"
    return f"chunk{headings[1:].rstrip()}\n{row}" if chunk == 1 else row


def final_comparison(scores: Scores) -> str:
    c = Comparison(scores)
    perplexities = {
        "Mean PPL(Q)": _figure(c.perplexity),
        "Mean PPL(base)": _figure(c.base_perplexity),
        "Cor(ln(PPL(Q)), ln(PPL(base)))": f"{c.correlation:7.2%}",
        "Mean ln(PPL(Q)/PPL(base))": _figure(c.log_ratio),
        "Mean PPL(Q)/PPL(base)": _figure(c.log_ratio.exp()),
        "Mean PPL(Q)-PPL(base)": _figure(c.difference),
    }
    ranks = {share: f"{_NAMED.get(share, f'{share:4.1f}%'):7}" for share in _PERCENTILES}
    lines = [
        "\n====== Perplexity statistics ======",
        *(f"{label:30}: {figure}" for label, figure in perplexities.items()),
        "\n====== KL divergence statistics ======",
        f"Mean    KLD: {_figure(mean(c.divergences))}",
        *(f"{rank} KLD: {np.percentile(c.divergences, share):10.6f}" for share, rank in ranks.items()),
        "\n====== Token probability statistics ======",
        f"Mean    Δp: {_figure(mean(c.shifts), '5.3f')} %",
        *(f"{rank} Δp: {np.percentile(c.shifts, share):6.3f}%" for share, rank in ranks.items()),
        f"RMS Δp    : {_figure(c.rms_shift, '5.3f')} %",
        f"Same top p: {_figure(c.same_top, '5.3f')} %",
    ]
    return "\n".join(lines) + "\n"


def _figure(estimate: Estimate, spec: str = "10.6f") -> str:
    return f"{estimate.value:{spec}} ± {estimate.error:{spec}}"
