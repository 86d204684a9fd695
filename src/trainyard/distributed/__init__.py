"""Elastic training: starts workers, and regroups them as they join and leave.

The launcher (the process of the train step) runs the coordinator, which alone decides the membership of the worker
group. Each worker is an agent with one training process per GPU. A membership change starts a new generation of the
group, in which the surviving processes reconnect without restarting.
"""
