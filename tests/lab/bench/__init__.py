"""Times the orchestration on the lab. docs/performance.md has the method."""
