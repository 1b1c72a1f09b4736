"""Speed measurements on fixed workloads."""
