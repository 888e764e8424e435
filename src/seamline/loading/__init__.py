"""What a block may ask for, and the loaders that answer: by counting, by packing, or with adapters' terms."""
