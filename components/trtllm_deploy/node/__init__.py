"""What runs on the hosts, as a zipapp: standard library only, Python 3.10 or newer.

Each verb reads a JSON request, changes only what differs, and prints a JSON result.
"""
