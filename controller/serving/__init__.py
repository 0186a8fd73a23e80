"""Admission's plumbing: the AdmissionReview, the HTTPS server, its certificates and its registration."""
