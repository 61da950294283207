"""Who the workers and replicas are, how they join, and what each of them holds and writes."""
