"""Dynamic providers. Users' state stores these import paths: never move or rename them."""
