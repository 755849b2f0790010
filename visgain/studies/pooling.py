"""One figure from several seeds, with an interval that allows for both the seeds and the test images."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import stats

from visgain.evaluation.counts import with_interval


def pooled(by_seed: Sequence[np.ndarray]) -> dict[str, Any]:
    """Each seed has its value and then its draws, all from the same draws of images.

    A bootstrap over three seeds would be far too narrow. So the seeds' variance is added to that of the images, and
    Student's t is taken at Satterthwaite's degrees of freedom.
    """
    table = np.array(by_seed)
    mean, values, count = table.mean(0), table[:, 0], len(table)
    estimate = with_interval(mean) | {"seeds": [float(value) if np.isfinite(value) else None for value in values]}
    if estimate["value"] is None or count == 1 or not (of_seeds := values.var(ddof=1) / count):
        return estimate
    variance = of_seeds + np.var(mean[1:], where=np.isfinite(mean[1:]))
    margin = stats.t.ppf(0.975, (count - 1) * (variance / of_seeds) ** 2) * variance**0.5
    return estimate | {"low": float(mean[0] - margin), "high": float(mean[0] + margin)}
