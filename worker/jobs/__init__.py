"""A job's life cycle in a worker's child: select, lease, open, report, commit, publish or put back."""
