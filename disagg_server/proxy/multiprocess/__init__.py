"""`num_workers`: several serving processes on one port, under a supervisor that coordinates them.

Each process routes from its own copy of the pools. It tells the others of its leases a few
milliseconds later, through the supervisor, and they mirror them. So no request waits for a message.
"""
