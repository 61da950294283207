"""The messages between the workers that hold a table. All tables share each exchange."""
