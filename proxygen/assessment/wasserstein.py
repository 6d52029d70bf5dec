"""The conditional Wasserstein distance (Sehwag et al. 2021), by exact optimal transport."""

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment

from proxygen.evaluation.intervals import Estimate
from proxygen.settings.common import Norm
from proxygen.store.records import Bytes, Images

# Matching takes cubic time.
_MAX_A_CLASS = 1000


def matched_distances(first: Bytes, second: Bytes, norm: Norm) -> np.ndarray:
    """Between equally many images, the cheapest transport plan is a matching."""
    points = [torch.from_numpy(each).flatten(1).double() / 255 for each in (first, second)]
    costs = torch.cdist(points[0], points[1], p=np.inf if norm == "linf" else 2).numpy()
    return np.asarray(costs[linear_sum_assignment(costs)])


def conditional_wasserstein(real: Images, proxy: Images, norm: Norm) -> Estimate | None:
    """The mean of each class's W₁, weighted by its share of the real images.

    Half of the real images stand in for the proxy to give the floor, at the same sample size.
    Classes that either side lacks are left out; if that is all of them, the result is None.
    """
    assert real.labels is not None and proxy.labels is not None
    rows = []
    for label in np.unique(real.labels):
        reals, proxies = real.pixels[real.labels == label], proxy.pixels[proxy.labels == label]
        if size := min(len(reals) // 2, len(proxies), _MAX_A_CLASS):
            distances = matched_distances(reals[:size], proxies[:size], norm)
            floor = matched_distances(reals[:size], reals[size : 2 * size], norm).mean()
            rows.append((len(reals), size, distances.mean(), distances.var() / size, floor))
    if not rows:
        return None
    shares, sizes, means, variances, floors = np.array(rows).T
    shares /= shares.sum()
    error = np.sqrt(shares**2 @ variances)
    return Estimate.with_error(shares @ means, error, int(sizes.sum()), float(shares @ floors))
