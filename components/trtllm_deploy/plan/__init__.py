"""From settings to what each host should have. Nothing here does I/O."""
