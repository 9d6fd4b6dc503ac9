"""Studies: environments × variants × seeds, on all cores or on a cluster."""
