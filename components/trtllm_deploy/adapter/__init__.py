"""The adapter, which serves the APIs of coding agents from the engine's chat completions.

It runs beside HAProxy under `gateway.agents`. HAProxy checks the key and passes a request here.
The adapter turns it into one that every supported engine takes, and sends that back through
HAProxy, which routes, limits and logs it like any other.

llm-rosetta converts between the APIs. The code here fits its results to the engine, refuses what
would otherwise be dropped, and corrects what it gets wrong. It never logs a request or an answer.
"""
