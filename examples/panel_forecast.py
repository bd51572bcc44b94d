"""One model for sectors of very different size: scale by sector, forecast, and invert.

The data is monthly US employment in thousands, from the Current Employment Statistics of the
Bureau of Labor Statistics. It is in the public domain, and comes with `pip install vega_datasets`.
"""

from sklearn.linear_model import Ridge
from vega_datasets import local_data

import gpuscale as gs

LAGS = [f"lag_{months}" for months in range(1, 7)]

wide = local_data.us_employment().drop(columns="nonfarm_change")
panel = wide.melt("month", var_name="sector", value_name="jobs")
is_past = panel["month"] < "2014"

# Fit on the past alone, so that the months to be forecast leak into no statistic.
scaler = gs.GroupScaler(gs.RobustScaler(columns=["jobs"]), by="sector").fit(panel[is_past])
scaled = scaler.transform(panel)

by_sector = scaled.groupby("sector")["jobs"]
lagged = scaled.assign(**{name: by_sector.shift(lag) for lag, name in enumerate(LAGS, 1)})
train, test = lagged[is_past].dropna(), lagged[~is_past]
model = Ridge(alpha=1e-3).fit(train[LAGS], train["jobs"])

forecast = scaler.inverse_transform(
    test[["month", "sector"]].assign(jobs=model.predict(test[LAGS]))
)

actual = panel["jobs"][~is_past]
last_month = panel.groupby("sector")["jobs"].shift()[~is_past]
print(forecast.groupby("sector").tail(1).iloc[[0, 6, 13]].round().to_string(index=False))
for name, guess in {"last month's value": last_month, "the forecast": forecast["jobs"]}.items():
    print(f"{name}: off by {(abs(guess - actual) / actual).mean():.3%}")
