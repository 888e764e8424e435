"""llama.cpp's GGUF files, read as the checkpoints that they were converted from.

The `gguf` package takes a tenth of a second to import, so only functions import it.
"""
