"""A sparse matrix that one backend holds whole."""

import numpy as np

from gpuscale.sources.base import Source
from gpuscale.sources.memory import MemorySource
from gpuscale.summaries import Levels
from gpuscale.typing import Floats


class SparseSource(MemorySource):
    def quantiles(self, levels: Levels, center: Floats | None = None) -> Floats:
        if self.part.weights is not None:
            raise NotImplementedError("sample_weight is not supported for sparse input.")
        return super().quantiles(levels, center)

    def subsample(self, values: int, random: np.random.RandomState) -> Source:
        """All of it: drawing stored values takes longer than sorting them, and loses detail."""
        return self

    def known_features(self) -> int:
        return int(self.part.block.shape[1])
