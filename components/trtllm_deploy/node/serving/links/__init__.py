"""The links that stay open, for the gateway and for monitoring.

Over each, the far host reports its replicas, and the near host forwards their ports. So a route
follows a replica that starts, moves or stops, with no step of `up` in between.
"""
