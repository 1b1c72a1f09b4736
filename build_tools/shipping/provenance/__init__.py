"""Signed statements of who built a wheel, and from what: SLSA provenance in a Sigstore bundle beside the wheel."""
