"""Docker and podman: finding an engine, building the wheel in a container, and the images that ship it."""
