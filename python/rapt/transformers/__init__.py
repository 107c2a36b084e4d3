"""Importing this registers `attn_implementation="rapt"` with Hugging Face transformers. It has no public names."""

from rapt.transformers import _registration

_registration.register()
