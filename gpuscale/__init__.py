"""Feature scaling at memory speed: on the GPU through CuPy, and on the CPU through NumPy."""

from gpuscale.backends.report import show_config
from gpuscale.scalers.mad import MADScaler
from gpuscale.scalers.maxabs import MaxAbsScaler
from gpuscale.scalers.minmax import MinMaxScaler
from gpuscale.scalers.normalizer import Normalizer
from gpuscale.scalers.quantile import QuantileTransformer
from gpuscale.scalers.robust import RobustScaler
from gpuscale.scalers.standard import StandardScaler

__all__ = [
    "MADScaler",
    "MaxAbsScaler",
    "MinMaxScaler",
    "Normalizer",
    "QuantileTransformer",
    "RobustScaler",
    "StandardScaler",
    "show_config",
]
