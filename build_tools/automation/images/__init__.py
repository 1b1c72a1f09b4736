"""What docker/Dockerfile runs as it builds an image."""
