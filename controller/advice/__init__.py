"""Warnings at admission about model servers whose memory settings do not suit a fraction."""
