"""Sizes, decoding and encoding of single images."""
