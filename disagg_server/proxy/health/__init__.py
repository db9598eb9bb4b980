"""Which workers get traffic.

`probe` asks a worker how it is, and `vitals` judges it. `hangs`, `stuck_handoffs` and
`suspicions` draw conclusions from real requests. `monitor` runs them all.
"""
