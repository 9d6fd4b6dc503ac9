"""Experience replay on the device, updated in place."""
