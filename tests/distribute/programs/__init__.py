"""What the tests in the folder above run in processes of their own."""
