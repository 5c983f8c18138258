"""How alike two maps over voxels are: of a rating's correlation with them, and of a score's."""

from collections.abc import Mapping

import numpy as np
from jaxtyping import Float
from scipy import sparse, stats

FEWEST_VOXELS = 10


def standardised(columns: Float[np.ndarray, "words k"]) -> Float[np.ndarray, "words k"]:
    """Centred and of length 1, so that a dot product is a correlation. A constant or broken column is 0."""
    centred = np.nan_to_num(columns - columns.mean(axis=0), nan=0, posinf=0, neginf=0)
    lengths = np.linalg.norm(centred, axis=0)
    return centred / np.where((lengths > 0) & (np.ptp(columns, axis=0) > 0), lengths, np.inf)


class Maps:
    """One subject's voxels, whole and by region. A voxel counts if it follows the rating at `p < level`."""

    def __init__(
        self, responses: Float[np.ndarray, "words voxels"], regions: Mapping[str, np.ndarray], level: float
    ) -> None:
        self._voxels = np.ascontiguousarray(standardised(responses).T)
        n, columns = len(responses), [np.arange(responses.shape[1]), *regions.values()]
        self.regions = ["all", *regions]
        starts = np.cumsum([0, *map(len, columns)])
        self._member = sparse.csr_array((np.ones(starts[-1]), np.concatenate(columns), starts)).tocsc()
        t = stats.t.ppf(1 - level / 2, n - 2)
        self._least = t / np.sqrt(n - 2 + t**2)

    def compare(
        self, rating: Float[np.ndarray, "words"], scores: Float[np.ndarray, "words k"]
    ) -> tuple[Float[np.ndarray, "2 regions k"], np.ndarray]:
        """Meta-correlation and sign agreement, and each region's voxel count, for `standardised` inputs."""
        brain = self._voxels @ rating.astype(np.float32)
        sensitive = (np.abs(brain) > self._least).nonzero()[0]
        member, brain = self._member[:, sensitive], brain[sensitive, None].astype(float)
        model = (self._voxels[sensitive] @ scores.astype(np.float32)).astype(float)
        count = member.sum(axis=1)
        enough = np.where(count >= FEWEST_VOXELS, count, np.nan)[:, None]
        b, bb, m, mm, bm, agree = (
            member @ values / enough
            for values in (brain, brain**2, model, model**2, brain * model, 1.0 * (brain * model > 0))
        )
        with np.errstate(invalid="ignore", divide="ignore"):
            return np.stack([(bm - b * m) / np.sqrt((bb - b**2) * (mm - m**2)), agree]), count.astype(int)
