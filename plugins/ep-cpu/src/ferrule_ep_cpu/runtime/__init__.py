"""What runs compiled steps: the thread pool, the step runner and their memory."""
