"""For the person with an environment: which of its extensions are broken, and installing the right one."""
