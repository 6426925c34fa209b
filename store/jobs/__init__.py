"""A job's spec, record, leases, parts and output log; admission, listing and recovery."""
