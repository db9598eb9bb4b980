"""`proxy.shared_state`: replicas cooperate through one Valkey or Redis server, the store.

Each replica has one `Replica`, beside its coordinator. The store only relays and caches: every
replica can serve without it, and fills an empty one again. Only this package imports `redis`.
"""
