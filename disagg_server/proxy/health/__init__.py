"""Which workers get traffic.

`probe` asks a worker how it is, and `worker_health` decides when to eject and readmit it. `hangs`,
`stuck_handoffs` and `strikes` draw conclusions from real requests. `monitor` runs them all.
"""
