"""Which workers the proxy has, and the other work that is done once for all of its processes.

Discovery sources, the config and the admin API give the desired workers. Each becomes an actual
worker once it passes a probe. The coordinator publishes the result to the serving processes, so
no request ever waits for this package.
"""
