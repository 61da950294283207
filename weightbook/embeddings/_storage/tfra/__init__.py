"""Reads the tables that TensorFlow Recommenders Addons (TFRA) has saved."""
