"""Scalers whose statistics merge, so that a fit can be continued."""

from abc import abstractmethod
from functools import partial
from typing import Any, Self

from gpuscale.scalers.base import Scaler
from gpuscale.sources.base import Source


class IncrementalScaler(Scaler, auto_wrap_output_keys=None):
    @abstractmethod
    def _fit_source(self, source: Source, resume: bool = False) -> dict[str, Any]:
        """With `resume`, the attributes for the rows seen so far and these together."""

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
        return self._continue_fit(X, y)

    def _continue_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        resume = hasattr(self, "n_samples_seen_")
        return self._fit(X, y, partial(self._fit_source, resume=resume), sample_weight, resume)
