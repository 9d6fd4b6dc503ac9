"""Playing a policy, and what its scores say."""
