"""The installed wheel, and the machine that it finds itself on."""
