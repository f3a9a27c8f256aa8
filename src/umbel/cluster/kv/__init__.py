"""The consistent key-value store in which the voters agree on the leader and on each commit.

Users know it as "the ledger". It is etcd, or an SQLite file if all voters are on one machine.
"""
