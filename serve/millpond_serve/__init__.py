"""The service on Ray Serve: the HTTP application, and the reconciler that runs the jobs."""
