"""A plan as instructions for each place in a pipeline, and their time and memory."""
