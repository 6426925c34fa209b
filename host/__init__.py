"""What any of the fleet's processes reads from its machine: settings, text files, GPUs, cores and limits."""
