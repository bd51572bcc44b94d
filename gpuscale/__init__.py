"""Feature scaling at memory speed: on the GPU through CuPy, and on the CPU through NumPy."""

from gpuscale.backends.report import show_config
from gpuscale.scalers.log import LogTransformer
from gpuscale.scalers.mad import MADScaler
from gpuscale.scalers.maxabs import MaxAbsScaler
from gpuscale.scalers.minmax import MinMaxScaler
from gpuscale.scalers.normalizer import Normalizer
from gpuscale.scalers.power import PowerTransformer
from gpuscale.scalers.quantile import QuantileTransformer
from gpuscale.scalers.robust import RobustScaler
from gpuscale.scalers.standard import StandardScaler

__all__ = [
    "LogTransformer",
    "MADScaler",
    "MaxAbsScaler",
    "MinMaxScaler",
    "Normalizer",
    "PowerTransformer",
    "QuantileTransformer",
    "RobustScaler",
    "StandardScaler",
    "show_config",
]
