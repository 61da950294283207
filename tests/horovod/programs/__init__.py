"""Suites that every rank runs. `ranks_test` starts them."""
