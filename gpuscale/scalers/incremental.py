"""Scalers whose statistics merge, so that a fit can be continued."""

from abc import abstractmethod
from functools import partial
from typing import Any, Self

from gpuscale.scalers.base import Scaler
from gpuscale.sources.base import Source


class IncrementalScaler(Scaler):
    @abstractmethod
    def _fit_source(self, source: Source, resume: bool = False) -> dict[str, Any]:
        """With `resume`, the attributes for the rows seen so far and these together."""

    def _fits_in_one_pass(self) -> bool:
        return True

    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """Add a batch to the fit. Any split into batches gives the statistics of the whole.

        Parameters
        ----------
        X : array, tensor, frame or sparse matrix of shape (n_samples, n_features)
            The batch.
        y : None
            Ignored.

        Returns
        -------
        self
        """
        resume = hasattr(self, "n_samples_seen_")
        return self._fit(X, y, partial(self._fit_source, resume=resume), resume=resume)
