"""Build again under changed conditions, and compare the bytes."""
