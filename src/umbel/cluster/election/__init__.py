"""Elects a leader among the voters, and runs its term.

Users know the leader as "the aggregator". It is not the leader of etcd's own Raft group, which the
code always calls "the Raft leader".
"""
