"""The Triton backend. It has run in Triton's interpreter and been compiled for sm_90, but has never run on a GPU."""
