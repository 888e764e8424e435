"""One short function for each of llama.cpp's architectures, which undoes what its converter does to a model."""
