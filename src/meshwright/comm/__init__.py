"""Starting and joining a job, its transports, and running a route over them."""
