"""A whole federation on one machine: programs, processes, ports and the run's folder."""
