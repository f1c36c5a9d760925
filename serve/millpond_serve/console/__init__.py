"""The web console: pages rendered on the server, for people who hold a key."""
