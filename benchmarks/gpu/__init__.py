"""Scoring, training and generation on a GPU, beside stock transformers. Nothing is downloaded."""
