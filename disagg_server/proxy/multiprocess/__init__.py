"""Several serving processes as one proxy: those of `num_workers`, and those of other replicas.

Each process routes from its own copy of the pools. It tells its peers of its leases a few
milliseconds later, and they mirror them. So no request waits for a message. The same messages have
two transports: the supervisor's socket pairs within a replica, and the store between replicas.
"""
