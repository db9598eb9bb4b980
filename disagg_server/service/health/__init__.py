"""Which workers get traffic: `probe` asks one, `vitals` judges one, and `monitor` runs both."""
