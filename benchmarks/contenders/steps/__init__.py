"""A durable workflow that calls `effect(0)`, `effect(1)` and so on, each as a step, in each framework.

A builder is an async context manager. It takes the store, the effect and the number of steps, and yields a
function that does one run under a given id.
"""
