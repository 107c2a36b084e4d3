"""Doors into Rapt with the calls of other attention libraries, as in `from rapt.compat import flashinfer`."""
